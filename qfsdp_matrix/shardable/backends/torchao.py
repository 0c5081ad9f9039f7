"""torchao, whose weights are tensor subclasses in ordinary layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..objects import is_a
from .default import Backend, Forward


class Torchao(Backend):
    incidental = ("kernel_preference",)

    def claims(self, layer: Any) -> bool:
        return any(is_a(parameter, "torchao") for parameter in layer.parameters(recurse=False))

    def rounds_inputs(self, layer: Any) -> bool:
        weights, settings = layer.parameters(), ("act_quant_kwargs", "activation_quantization")
        return any(getattr(weight, name, None) for weight in weights for name in settings)

    def may_wrap_calls(self, layer: Any) -> bool:
        is_linear = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
        # NF4Tensor dequantizes again in its own backward.
        return is_linear and not is_a(layer.weight, "torchao", "NF4Tensor")

    def wrap_call(
        self, layer: Any, forward: Forward, args: tuple[Any, ...], is_sharded: bool
    ) -> Forward | None:
        if not is_sharded or torch.compiler.is_dynamo_compiling():
            return None
        has_backward = torch.is_grad_enabled() and len(args) == 1 and args[0].requires_grad
        return partial(_run_again_in_backward, layer) if has_backward else None

    def values_of(self, subclass: Any) -> Tensor:
        is_nf4 = is_a(subclass, "torchao", "NF4Tensor")
        values: Tensor = subclass.get_original_weight() if is_nf4 else subclass.dequantize()
        # AWQ and SmoothQuant scale the input's columns, where the float model scales the weight's.
        if (input_scale := getattr(subclass, "act_pre_scale", None)) is not None:
            values = values * input_scale
        return values.to(subclass.dtype)


def _run_again_in_backward(layer: Any, x: Tensor) -> Any:
    """Or autograd would keep the dequantized weight of every layer, whole, on every rank."""
    weight, bias = layer.weight, layer.bias

    def linear(x: Tensor) -> Tensor:
        return nn.functional.linear(x, weight, bias)

    return checkpoint(linear, x, use_reentrant=False, preserve_rng_state=False)
