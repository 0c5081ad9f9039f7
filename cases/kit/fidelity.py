"""How the quantized model relates to the float one: how closely, and in how many of its layers."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import tensors
from .lora import LowRank
from .models import TOKENS
from .subjects import Subject
from .verdict import distance

_RELATED = 0.5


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


class Passing(NamedTuple):
    """The names of the layers that compute as the float ones do, and differentiate otherwise."""

    nothing: list[str]
    unrelated: list[str]


def input_gradients(quantized: Subject, floats: Subject) -> Passing:
    """A fault that needs no FSDP is the reference's too, so each layer meets its float one."""
    found, now = Passing([], []), dict(quantized.model.named_modules())
    for name, layer in floats.model.named_modules():
        if isinstance(layer, nn.Linear) and name in now:
            (output, gradient), wanted = _probe(now[name], layer), _probe(layer, layer)
            if (related := correlation(output, wanted[0])) < _RELATED:
                continue
            if not gradient.any():
                found.nothing.append(name)
            elif correlation(gradient, wanted[1]) < related / 2:
                found.unrelated.append(name)
    return found


def _probe(layer: nn.Module, like: nn.Linear) -> tuple[Tensor, Tensor]:
    """The output for a random input, and that input's gradient."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(TOKENS, like.in_features, generator=random).to(like.weight).requires_grad_()
    output, gradient = layer(x), None
    if output.requires_grad:
        from_above = torch.randn(output.shape, generator=random).to(output)
        [gradient] = torch.autograd.grad(output, x, from_above, allow_unused=True)
    return output.detach(), torch.zeros_like(x) if gradient is None else gradient
