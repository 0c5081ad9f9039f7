"""A conformance harness and compatibility matrix for quantized models under PyTorch FSDP.

The names here, `qfsdp_matrix.native.__all__` and `qfsdp_matrix.pytest_plugin.matrix_test` are
the public API. Every other module is internal.
"""

from qfsdp_matrix.adapter import Adapter, Calibrate, Recipe, Unsupported

__all__ = ["Adapter", "Calibrate", "Recipe", "Unsupported"]
