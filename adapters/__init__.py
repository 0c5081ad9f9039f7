"""One adapter for each backend. Each imports its library only when it is called."""
