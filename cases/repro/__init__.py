"""Writes a cell as a script, from the very code that the harness runs.

`specializing` follows a check with its set-up known, and leaves out whatever that decides.
`shrinking` and `inlining` tidy what is left, and `printing` makes one file of it.
"""
