"""Writes a red cell as a short script, and a case as lines to paste."""
