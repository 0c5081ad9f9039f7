"""Row-scaled int8 and fp8 weights that work under FSDP.

`quantize_` is the interface. `hugging_face` adds one for transformers, and is imported on request.
"""

# Importing these registers the tensor's ops and lets `torch.load(weights_only=True)` rebuild it.
from . import collectives, compute, layout, merging, stored  # noqa: F401
from .quantize import quantize_

__all__ = ["quantize_"]
