"""A conformance harness and compatibility matrix for quantized models under PyTorch FSDP.

The names here, those in the `__all__` of `audit`, `native` and `shardable`, and
`pytest_plugin.matrix_test` are the public API. Every other module is internal.
"""

from qfsdp_matrix.adapter import Adapter, Calibrate, Recipe, Unsupported

__all__ = ["Adapter", "Calibrate", "Recipe", "Unsupported"]
