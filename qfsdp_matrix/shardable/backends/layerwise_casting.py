"""diffusers' `enable_layerwise_casting`, which keeps a layer in float8 between its calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import objects
from ..torch_private import PARAMETERS
from .default import Backend, Forward


def _hook(layer: Any) -> Any:
    registry = vars(layer).get("_diffusers_hook")
    return None if registry is None else registry.get_hook("layerwise_casting")


def _cast(layer: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    held = {name: getattr(layer, name) for name in vars(layer)[PARAMETERS]}
    return {name: tensor.to(dtype) for name, tensor in held.items() if tensor is not None}


class LayerwiseCasting(Backend):
    biases = ()
    needs_a_quantizer = False

    def claims(self, layer: Any) -> bool:
        return _hook(layer) is not None

    def may_wrap_calls(self, layer: Any) -> bool:
        return True

    def wrap_call(
        self, layer: Any, forward: Forward, args: tuple[Any, ...], is_sharded: bool
    ) -> Forward | None:
        return partial(_with_cast_copies, layer, forward)

    def dequantize(self, layer: Any, label: str, dtype: torch.dtype) -> dict[str, Tensor]:
        return _cast(layer, _hook(layer).compute_dtype)


def _with_cast_copies(layer: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The hook casts the layer in place with `to`, which cannot reach into the bytes."""
    copies = vars(layer)[PARAMETERS] | _cast(layer, _hook(layer).compute_dtype)
    with objects.replaced(layer, to=lambda **ignored: layer, **{PARAMETERS: copies}):
        return forward(*args, **kwargs)
