"""Block FP8, in transformers' `FP8Linear` and `FP8Experts`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.fp8 import codes_of, decode
from .tensor import Stored, fold_, one_expert_at_a_time_


def has_codes(module: Any) -> bool:
    return bool(codes_of(module))


def _decode(block_size: Any, stored: Stored) -> Tensor:
    return decode(stored["weight"], stored["weight_scale_inv"], block_size)


def pack_(layer: Any, dtype: torch.dtype) -> None:
    """For a machine without the kernels. These layers compute plainly with a wider weight."""
    for name, codes in codes_of(layer).items():
        activations = f"{name}_activation_scale" if codes.ndim == 3 else "activation_scale"
        scales = [f"{name}_scale_inv", activations]
        keys = [name, *(key for key in scales if getattr(layer, key, None) is not None)]
        fold_(layer, name, keys, partial(_decode, layer.block_size), codes.shape, dtype)
        if codes.ndim == 3:
            one_expert_at_a_time_(layer)
            # Its forward looks each expert's scales up, and then does not use them.
            vars(layer).update(dict.fromkeys(scales, (None,) * len(codes)))
