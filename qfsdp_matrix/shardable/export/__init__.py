"""Takes a model's tensors out of its shards and out of our bytes, and puts them back."""
