"""Layers that keep a published checkpoint's weights as the file has them, and can train adapters.

This is a step before `prepare_`. It gives the model's own layers, with a `Packed` tensor for each
weight, and the core takes those as it takes any library's.
"""

import torch
from torch import nn

from ..objects import is_a
from . import compressed_tensors, fp8, mxfp4
from .freezing import freeze_if_fresh_


def convert_(model: nn.Module) -> None:
    """Take over what transformers has loaded into layers that cannot be sharded or cannot train."""
    modules = list(model.modules())
    compressed = list(filter(compressed_tensors.is_compressed, modules))
    swizzled = list(filter(mxfp4.is_swizzled, modules))
    if compressed:
        compressed_tensors.pack_(model, _float_dtype(model))
    for mlp in swizzled:
        mxfp4.unswizzle_(mlp)
    if (compressed or swizzled) and (quantizer := getattr(model, "hf_quantizer", None)):
        from .quantizers import PACKING

        quantizer.__class__ = PACKING.get(type(quantizer), type(quantizer))
    published = [*compressed, *(mlp.experts for mlp in swizzled), *filter(fp8.has_codes, modules)]
    if published and is_a(model, "transformers", "PreTrainedModel"):
        freeze_if_fresh_(model, published)


def _float_dtype(model: nn.Module) -> torch.dtype:
    floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize > 1)
    return next(floats, torch.float32)
