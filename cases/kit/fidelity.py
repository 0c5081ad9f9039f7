"""How the quantized model relates to the float one: how closely, and in how many of its layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import tensors
from .lora import LowRank
from .subjects import Subject
from .verdict import distance


def correlation(output: Tensor, floats: Tensor) -> float:
    """Of what varies from token to token, since biases are alike whatever the weights are."""
    if output.shape != floats.shape:
        return 0.0
    a, b = (torch.atleast_2d(t.double()).flatten(0, -2) for t in (output, floats))
    if (b - b.mean(0)).any():
        a, b = a - a.mean(0), b - b.mean(0)
    size = float(a.norm() * b.norm())
    return float((a * b).sum()) / size if size else 0.0


def watch(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each layer's latest inputs and output, by name, from now on."""
    calls: dict[str, tuple[Any, Any]] = {}

    def note(name: str, layer: nn.Module, inputs: Any, keywords: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.numel() and not keywords:
            copies = tuple(x.detach().clone() if isinstance(x, Tensor) else x for x in inputs)
            calls[name] = copies, output.detach().clone()

    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) or list(layer.parameters(recurse=False)):
            layer.register_forward_hook(partial(note, name), with_kwargs=True)
    return calls


def quantized_fraction(
    quantized: Subject, floats: Subject, calls: dict[str, tuple[Any, Any]]
) -> float:
    """The share of the float model's elements in layers that hold or compute something else now.

    Their classes say little: some libraries convert every layer, and then turn most of them off.
    """
    now = quantized.parameters()
    sizes: dict[int, int] = {}
    changed = set()
    for name, layer in floats.model.named_modules():
        own = dict(layer.named_parameters(name, recurse=False))
        if not own or isinstance(layer, LowRank):
            continue
        sizes |= {id(p): p.numel() for p in own.values()}
        stored = all(
            key in now and tensors.same_leaves(tensors.leaves(now[key]), tensors.leaves(p))
            for key, p in own.items()
        )
        if not (stored and _computes_alike(layer, calls.get(name))):
            changed |= {id(p) for p in own.values()}
    return sum(sizes[key] for key in changed) / max(sum(sizes.values()), 1)


@torch.no_grad()
def _computes_alike(layer: nn.Module, call: tuple[Any, Any] | None) -> bool:
    if call is None or any(layer.children()):  # its output would be its children's doing
        return True
    inputs, output = call
    dtype = next((x.dtype for x in inputs if torch.is_tensor(x) and x.is_floating_point()), None)
    cast = {name: p.to(dtype or output.dtype) for name, p in layer.named_parameters()}
    # In float32, the same product can differ in its last bits with and without grad.
    wanted = torch.func.functional_call(layer, cast, inputs)
    return wanted.shape == output.shape and distance(output, wanted) < 1e-5
