"""Low-rank adapters, which give the training checks something to train on frozen weights."""
# mypy: no-warn-return-any

from typing import Any

import torch
from torch import Tensor, nn

LORA_RANK = 4


# It holds bare parameters, so that no library takes it for a layer to quantize. `b` is not the
# customary zeros, which would make the gradient of `a` zero whatever happened.
class LowRank(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(LORA_RANK, inputs) * inputs**-0.5)
        self.b = nn.Parameter(torch.randn(outputs, LORA_RANK) * 0.1)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.a.T @ self.b.T


class Lora(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.lora = base, LowRank(base.in_features, base.out_features)

    @property
    def weight(self) -> Any:  # some models read their layers' dtype from here
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora(x)


def add_lora(module: nn.Module) -> nn.Module:
    # An attention layer reads its Linear's weight and never calls the layer.
    if not isinstance(module, nn.Linear | nn.MultiheadAttention):
        for name, child in module.named_children():
            setattr(module, name, add_lora(child))
    return Lora(module) if isinstance(module, nn.Linear) else module
