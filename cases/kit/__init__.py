"""Models, set-ups, probes and checks in plain torch. Nothing here imports the harness."""
