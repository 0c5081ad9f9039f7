"""`full_state_dict` and `load_full_state_dict_`: the model in its library's own format."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import gather, torch_private
from .convert import Unpacked
from .find import CHILD
from .layout import Layout

T = TypeVar("T")


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """What the unprepared, unsharded model's `state_dict()` would give, on rank 0's CPU.

    Every rank calls it. The others get an empty dict, and never hold more than one tensor whole,
    or under FSDP1 the units that enclose it.
    """
    gathered = gather.gather(model)
    return _on_rank_0(lambda: _export(gathered)) or {}


@torch.no_grad()
def load_full_state_dict_(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Load a state dict of the library's own format, as `full_state_dict` gives, in place.

    Every rank calls it, and only rank 0's `state` is read. If that does not fit the model, every
    rank raises and nothing has been changed.
    """
    gathered = gather.gather(model)
    converted = _on_rank_0(lambda: _import(gathered, state))
    gather.scatter_(model, converted or {})


def _on_rank_0(work: Callable[[], T]) -> T | None:
    """Run `work` on rank 0. If it fails, fail everywhere, or the others would wait for ever."""
    if not gather.is_rank_0():
        if failure := gather.from_rank_0(None):
            raise failure[0](failure[1])
        return None
    try:
        result = work()
    except Exception as error:
        builtin = type(error) in (ValueError, NotImplementedError)
        gather.from_rank_0((type(error) if builtin else RuntimeError, f"On rank 0: {error}"))
        raise
    gather.from_rank_0(None)
    return result


def _clean(key: str) -> str:
    return f".{key}".replace(f".{torch_private.COMPILED_PREFIX}", ".")[1:]


def _unpack(gathered: gather.Gathered, exporting: bool) -> dict[str, Unpacked]:
    """Take each layer's entries out of `gathered.state`, and leave the layer at its place."""
    state = gathered.state
    if meta := [key for key, value in state.items() if getattr(value, "is_meta", False)]:
        raise ValueError(f"{meta[0]} is on the meta device. Call model.to_empty first.")
    owners: dict[str, list[str]] = {prefix: [] for prefix in gathered.layers}
    for key in state:
        prefixes = [key[: i + 1] for i, letter in enumerate(key) if letter == "."]
        for prefix in owners.keys() & ["", *prefixes]:
            if gathered.layers[prefix].ways.owns(key.removeprefix(prefix)):
                owners[prefix].append(key)
    unpacked = {}
    regions: dict[int, list[Tensor]] = {}
    for prefix, layer in gathered.layers.items():
        key = f"{prefix}{CHILD}.{layer.layout.name}"
        packed, state[key] = state[key], None
        layer.check_dtype(packed)
        if exporting:
            layer.check_header(packed)
        if id(layer.layout) not in regions:  # tied layers have one layout
            regions[id(layer.layout)] = _split(layer.layout, packed)
        others = {key.removeprefix(prefix): state.pop(key) for key in owners[prefix]}
        unpacked[key] = Unpacked(layer, prefix, regions[id(layer.layout)], others)
    return unpacked


def _split(layout: Layout, packed: Tensor) -> list[Tensor]:
    """Copies, as torch.save and safetensors refuse tensors of several dtypes in one storage."""
    data = packed.view(torch.uint8)
    return [data[region.start : region.stop].clone() for region in layout.regions]


def _join(layout: Layout, regions: list[Tensor]) -> Tensor:
    packed = torch.zeros(layout.size, dtype=torch.uint8, device="cpu")
    packed[: len(layout.header)] = torch.tensor(layout.header, dtype=torch.uint8, device="cpu")
    for place, region in zip(layout.regions, regions, strict=True):
        packed[place.start : place.stop] = region
    regions.clear()
    return packed.view(layout.dtype)


def _export(gathered: gather.Gathered) -> dict[str, Any]:
    unpacked = _unpack(gathered, exporting=True)
    exported: dict[str, Any] = OrderedDict()
    for key, value in gathered.state.items():
        if layer := unpacked.get(key):
            exported |= {_clean(layer.prefix + name): v for name, v in layer.state_dict().items()}
        else:
            exported[_clean(key)] = value
    return exported


def _import(gathered: gather.Gathered, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"Rank 0 must pass a state dict, not {type(given).__name__}.")
    unpacked, state = _unpack(gathered, exporting=False), gathered.state
    names = {
        key: {name: _clean(layer.prefix + name) for name in layer.state_dict()}
        for key, layer in unpacked.items()
    }
    plain = [key for key in state if key not in unpacked]
    _check_keys(given, {*map(_clean, plain), *(k for n in names.values() for k in n.values())})

    for key in plain:
        value = given[_clean(key)]
        if isinstance(state[key], Tensor) and getattr(value, "shape", None) != state[key].shape:
            raise ValueError(
                f"{_clean(key)} must be a tensor of shape {list(state[key].shape)} to be loaded."
            )
        state[key] = state[key].copy_(value) if isinstance(state[key], Tensor) else value
    stale = []
    for key, layer in unpacked.items():
        stale += layer.load_({name: given[full] for name, full in names[key].items()})
    if stale:
        warnings.warn(
            f"The library's state dict has no values for {_some(stale)}, so they keep their old "
            "ones. If they depend on the weights, use torch.distributed.checkpoint instead.",
            stacklevel=2,
        )
    joined: dict[int, Tensor] = {}
    for key, layer in unpacked.items():
        layout = layer.layer.layout
        if id(layout) not in joined:
            joined[id(layout)] = _join(layout, layer.regions)
        state[key] = joined[id(layout)]
        state |= {layer.prefix + name: value for name, value in layer.others.items()}
    return state


def _check_keys(given: Mapping[str, Any], expected: set[str]) -> None:
    if expected != set(given):
        missing, extra = _some(sorted(expected - set(given))), _some(sorted(set(given) - expected))
        raise ValueError(
            f"The state dict does not fit the model. Missing keys: {missing}. Unexpected keys: "
            f"{extra}. It must come from a model of the same structure, quantized the same way."
        )


def _some(keys: list[str]) -> str:
    return (", ".join(keys[:3]) or "none") + (f" and {len(keys) - 3} more" if keys[3:] else "")
