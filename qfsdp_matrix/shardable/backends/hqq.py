"""HQQ."""

from typing import Any

import torch
from torch import Tensor

from ..objects import is_a
from .default import Backend


class Hqq(Backend):
    def claims(self, layer: Any) -> bool:
        return is_a(layer, "hqq", "HQQLinear")

    def float_weight(self, layer: Any, label: str, dtype: torch.dtype) -> Tensor:
        weight: Tensor = layer.dequantize()
        return weight
