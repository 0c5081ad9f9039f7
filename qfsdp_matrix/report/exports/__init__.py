"""Results as files for other programs to read."""
