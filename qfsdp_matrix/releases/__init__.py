"""Other releases of a package: which there are, how to run on one, and where an outcome changed."""
