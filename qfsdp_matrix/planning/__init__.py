"""From a selection to a plan. Nothing here starts a process."""
