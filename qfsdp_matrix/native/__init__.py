"""Row-scaled int8 and fp8 weights that work under FSDP. `quantize_` is the whole interface."""

# Importing these registers the tensor's ops and lets `torch.load(weights_only=True)` rebuild it.
from . import collectives, compute, layout, stored  # noqa: F401
from .quantize import quantize_

__all__ = ["quantize_"]
