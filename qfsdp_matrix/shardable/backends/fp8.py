"""transformers' own layers for block FP8."""

from typing import Any

import torch
from torch import Tensor

from ..objects import is_a
from .default import Backend


def codes_of(layer: Any) -> dict[str, Tensor]:
    """Its FP8 weights, by name."""
    if not is_a(layer, "transformers", "FP8Linear", "FP8Experts"):
        return {}
    own = dict(layer.named_parameters(recurse=False))
    return {
        name: parameter
        for name, parameter in own.items()
        if parameter.dtype == torch.float8_e4m3fn and f"{name}_scale_inv" in own
    }


def decode(codes: Tensor, scales: Tensor, block_size: Any) -> Tensor:
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    values: Tensor = _dequantize_fp8_weight(codes, scales, block_size, torch.float32)
    return values


class Fp8(Backend):
    def claims(self, layer: Any) -> bool:
        return bool(codes_of(layer))

    def float_codes(self, layer: Any) -> list[Tensor]:
        """It takes a wider weight for a float one, and skips its scales."""
        return list(codes_of(layer).values())

    def dequantize(self, layer: Any, label: str, dtype: torch.dtype) -> dict[str, Tensor]:
        from transformers.integrations import finegrained_fp8

        if not hasattr(finegrained_fp8, "_dequantize_fp8_weight"):  # as in transformers 5.16
            return super().dequantize(layer, label, dtype)
        own = layer.named_parameters(recurse=False)
        floats = {name: value for name, value in own if name.endswith("bias")}
        for name, codes in codes_of(layer).items():
            scales = getattr(layer, f"{name}_scale_inv")
            floats[name] = decode(codes, scales, layer.block_size).to(dtype)
        return floats
