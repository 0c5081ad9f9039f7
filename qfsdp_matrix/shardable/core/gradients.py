"""Stops a backward that would go on without the gradient of a layer's input.

A layer that is meant for inference, such as torchao's dynamic int8, may leave autograd and raise
nothing. Adapters before it would still train, on what reaches them around the layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import PARAMETERS


def are_cut(layer: nn.Module, args: tuple[Any, ...], output: Any) -> bool:
    x = args[0] if args else None
    if not (isinstance(x, Tensor) and isinstance(output, Tensor)):
        return False
    if not (x.requires_grad and x.numel() and torch.is_grad_enabled()):
        return False
    if not output.requires_grad:
        return True
    # Under FSDP1 even a frozen bias has a gradient, if its flat parameter does.
    bias = vars(layer)[PARAMETERS].get("bias", vars(layer).get("bias"))
    return getattr(bias, "requires_grad", False) and not _leads(output, x)


def _leads(output: Tensor, x: Tensor) -> bool:
    wanted, nodes = torch.autograd.graph.get_gradient_edge(x).node, {output.grad_fn}
    while nodes and wanted not in nodes:
        nodes = {after for node in nodes if node for after, _ in node.next_functions}
    return bool(nodes)


class Refusal(torch.autograd.Function):
    """Passes the output on, since inference may run with gradients enabled."""

    @staticmethod
    def forward(context: Any, output: Tensor, x: Tensor, label: str) -> Tensor:
        context.label = label
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(
            f"The library of {context.label} passes no gradient to its input, with or without "
            "FSDP, so the layers before it would train on wrong gradients. To train, quantize only "
            "the weights, as torchao's Int8WeightOnlyConfig does."
        )
