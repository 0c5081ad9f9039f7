"""Ids, cells, their files and formats. Nothing here imports torch."""
