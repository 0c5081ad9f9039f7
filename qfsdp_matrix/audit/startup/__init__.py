"""The folder that the command puts on its job's PYTHONPATH."""
