"""All that `shardable` knows of FSDP's constructors and of Hugging Face's libraries.

A function whose first argument is `original` is a patch, and is listed in `patches.py`. Nothing
here imports a library unless it is given one of its objects.
"""
