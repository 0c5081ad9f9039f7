"""Fused experts whose weights are `Packed`, to which peft may add adapters for one call."""

from functools import partial
from typing import Any

from .. import objects
from ..torch_private import PARAMETERS
from .default import Backend, Forward

DELTAS = "adapter_deltas"
"""The attribute that holds what is to be added, by the weight's name."""


def is_packed(weight: Any) -> bool:
    """Its placeholder too, which has its class's name."""
    return objects.is_a(weight, "qfsdp_matrix", "Packed")


class PackedExperts(Backend):
    biases = ("gate_up_proj_bias", "down_proj_bias")

    def claims(self, layer: Any) -> bool:
        return any(is_packed(p) and p.ndim == 3 for p in layer.parameters(recurse=False))

    def may_wrap_calls(self, layer: Any) -> bool:
        return True

    def wrap_call(
        self, layer: Any, forward: Forward, args: tuple[Any, ...], is_sharded: bool
    ) -> Forward | None:
        return partial(_with_deltas, layer, forward) if DELTAS in vars(layer) else None


def _with_deltas(layer: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    deltas, dtype = vars(layer)[DELTAS], args[0].dtype
    adapted = {name: (getattr(layer, name) + delta).to(dtype) for name, delta in deltas.items()}
    with objects.replaced(layer, **{PARAMETERS: vars(layer)[PARAMETERS] | adapted}):
        return forward(*args, **kwargs)
