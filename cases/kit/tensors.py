"""Reads quantized tensors without asking them to support any op."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_private
from .torch_private import local


def is_wrapper(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def leaves(tensor: Tensor, prefix: str = "") -> dict[str, Tensor]:
    """The plain tensors that hold this rank's part of a tensor, by attribute path."""
    tensor = local(torch_private.awaited(tensor))
    if not is_wrapper(tensor):
        with torch.no_grad():
            return {prefix: tensor.as_subclass(Tensor).detach()}
    wrapper: Any = tensor
    return {
        path: leaf
        for name in wrapper.__tensor_flatten__()[0]
        if isinstance(inner := getattr(wrapper, name), Tensor)
        for path, leaf in leaves(inner, f"{prefix}.{name}").items()
    }


def snapshot(tensor: Tensor) -> dict[str, Tensor]:
    return {path: leaf.to("cpu", copy=True) for path, leaf in leaves(tensor).items()}


def master(tensor: Tensor) -> Tensor | None:
    """The float values of a plain tensor, or of a wrapper around nothing but float values."""
    only, *scales = leaves(tensor).values()
    whole = (only.shape, only.dtype) == (local(tensor).shape, tensor.dtype)
    return only if whole and not scales else None


def attached(owner: object, prefix: str = "", depth: int = 3) -> dict[str, Tensor]:
    """The tensors in a weight's attributes, such as packed storage's scales."""
    found = {}
    named = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    for name, value in named.items():
        if isinstance(value, Tensor):
            found[f"{prefix}{name}"] = value.detach().as_subclass(Tensor).to("cpu", copy=True)
        elif depth and not (str(name).startswith("_") or isinstance(value, nn.Module | type)):
            found |= attached(value, f"{prefix}{name}.", depth - 1)
    return found


def values(tensor: Tensor, dequantize: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """What an undistributed tensor stands for, or None if its library cannot say."""
    if type(tensor) not in (Tensor, nn.Parameter):
        with torch.no_grad():
            if (dequantized := dequantize(tensor)) is not None:
                return dequantized.detach()
    return master(tensor)


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = (t.cpu().flatten().clone(memory_format=torch.contiguous_format) for t in (a, b))
    return a.numel() == 0 or torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def same_leaves(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    return a.keys() == b.keys() and all(same_bits(a[path], b[path]) for path in a)


def rms(tensors: Iterable[Tensor]) -> float:
    sums = [(float(t.double().square().sum()), t.numel()) for t in tensors]
    return float((sum(s for s, _ in sums) / max(sum(n for _, n in sums), 1)) ** 0.5)
