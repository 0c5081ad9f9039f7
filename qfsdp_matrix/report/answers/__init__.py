"""What `explain`, `recommend` and `run` print."""
