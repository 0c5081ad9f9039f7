"""One way to quantize, as plain functions and the claims that the checks hold it to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Quantize = Callable[[nn.Module, Callable[[nn.Module], None]], nn.Module]
"""Takes a model and the function that calibrates it, and returns the quantized model."""


def torch_optimizer(kind: str) -> Any:
    return getattr(torch.optim, kind)


@dataclass(frozen=True)
class Library:
    quantize: Quantize
    quantize_sharded: Quantize
    dequantize: Callable[[Tensor], Tensor | None] = lambda weight: None
    optimizer: Callable[[str], Callable[..., Any]] = torch_optimizer
    after_step: Callable[[nn.Module], None] = lambda model: None
    config: Callable[[], Any] = lambda: None
    """Makes the `quantization_config` that transformers takes, if there is one."""
    structure: Callable[[nn.Module], Any] | None = None
    """What is saved beside the state dict, if a checkpoint needs more."""
    restore: Callable[[nn.Module, Any], nn.Module] = lambda model, structure: model
    trainable: bool = False
    saves_memory: bool = True
    quantizes: bool = True
    dtype: torch.dtype = torch.float32
    packed: bool = False
    """The weight is opaque bytes."""
    experts: bool = False
    fused_experts: bool = False
    optimizer_state: bool = False
