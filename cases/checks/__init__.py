"""One module for each check: `expect` runs the reference, and `verify` the sharded model."""
