"""Writes a cell as a script, and a case as lines to paste, from the files in `templates/`.

`copying` then adds the definitions and the imports that the text uses, as they stand in the source.
"""
