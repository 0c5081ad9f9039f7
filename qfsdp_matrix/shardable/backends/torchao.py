"""torchao, whose weights are tensor subclasses in ordinary layers."""

from typing import Any

from torch import Tensor

from ..objects import is_a
from .default import Backend


class Torchao(Backend):
    incidental = ("kernel_preference",)

    def claims(self, layer: Any) -> bool:
        return any(is_a(parameter, "torchao") for parameter in layer.parameters(recurse=False))

    def values_of(self, subclass: Any) -> Tensor:
        is_nf4 = is_a(subclass, "torchao", "NF4Tensor")
        values: Tensor = subclass.get_original_weight() if is_nf4 else subclass.dequantize()
        # AWQ and SmoothQuant scale the input's columns, where the float model scales the weight's.
        if (input_scale := getattr(subclass, "act_pre_scale", None)) is not None:
            values = values * input_scale
        return values.to(subclass.dtype)
