"""One module for each subcommand: the only place where the other packages meet."""
