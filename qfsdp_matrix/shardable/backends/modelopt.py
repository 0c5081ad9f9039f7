"""NVIDIA modelopt, after `compress`. Its scales are in the layer's quantizer submodules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..objects import is_a
from .default import Backend

# What its fp8 and nvfp4 kernels work out from the scales at their first call, on a GPU.
_CACHES = (
    *("_scale_a", "_scale_b"),
    *("_input_global_scale", "_weight_global_scale", "_weight_amax", "alpha"),
)


def _is_linear(layer: Any) -> bool:
    return is_a(layer, "modelopt", "RealQuantLinear")


class Modelopt(Backend):
    def claims(self, layer: Any) -> bool:
        return is_a(layer, "modelopt")

    def normalize_(self, layers: Sequence[Any]) -> None:
        for layer in layers:
            self.drop_caches_(layer)
            for module in layer.modules():
                calibrator = getattr(module, "_calibrator", None)
                if is_a(module, "modelopt", "TensorQuantizer") and calibrator is not None:
                    calibrator.reset()  # its statistics are as large as the scales

    def drop_caches_(self, layer: Any) -> None:
        if _is_linear(layer):
            for name in _CACHES:
                vars(layer).pop(name, None)

    def float_weight(self, layer: Any, label: str, dtype: torch.dtype) -> Tensor:
        if not _is_linear(layer):
            return super().float_weight(layer, label, dtype)
        weight: Tensor = layer.weight_quantizer(layer.weight)
        if (input_scale := layer.input_quantizer.pre_quant_scale) is not None:
            weight = (weight * input_scale).to(weight.dtype)
        return weight
