"""Converts between the prepared model's state dict and its library's own, whole on rank 0."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .. import backends
from ..core import layout
from ..core.carrier import Carrier
from ..core.discovery import CHILD
from ..core.layer import Layer, unprepared
from ..core.layout import Layout
from ..torch_private import ShardedTensor
from . import wrappers
from .gather import MARK, Gather
from .scatter import scatter_
from .unpacked import Unpacked
from .wrappers import plain_name

State = dict[str, Any]
# Given a state dict and the entries that the model wants, it adds those that have other names.
Rename = Callable[[State, State], None]

_PACKED = f".{CHILD}.v"
# In the name of a layer that peft has put an adapter on.
ADAPTED = ".base_layer."


class _Gathered(NamedTuple):
    state: State
    """The prepared model's state dict. Its tensors are whole copies on the CPU."""
    layers: dict[str, Layer]
    """Each prepared layer by its prefix in `state`. A layer used twice has two."""


@torch.no_grad()
def full_state_dict(model: nn.Module) -> State:
    """What the unprepared, unsharded model's `state_dict()` would give, on rank 0's CPU.

    Every rank calls it. The others get an empty dict, and never hold more than one tensor whole,
    or under FSDP1 the units that enclose it.
    """
    gather = _gather(model)
    twin = gather.on_rank_0()
    return gather.ranks.on_rank_0(lambda: _export(_take_state(twin))) or {}


@torch.no_grad()
def load_(model: nn.Module, state: Mapping[str, Any] | None, rename: Rename) -> None:
    """`load_full_state_dict_`."""
    gather = _gather(model)
    model, ranks = gather.model, gather.ranks
    ranks.on_rank_0(_check_is_whole, state)
    ranks.each(wrappers.end_interrupted_pass_, model)
    twin = gather.on_rank_0()
    converted = ranks.on_rank_0(lambda: _import(model, _take_state(twin), state, rename))
    scatter_(model, converted or {}, ranks)


def _gather(model: nn.Module) -> Gather:
    for layer in unprepared(model):
        module = layer.parts[""]
        is_split = any(isinstance(parameter, DTensor) for parameter in layer.parameters())
        is_flat = bool(FullyShardedDataParallel.fsdp_modules(wrappers.outermost(model)))
        if backends.of(module).is_quantized(module) and (is_split or is_flat):
            raise NotImplementedError(
                f"Reading {layer.label} is not supported, as it was sharded without its scales. "
                "Call shardable.prepare_ before sharding the model."
            )
    return Gather(model)


def _take_state(twin: nn.Module) -> _Gathered:
    """From `Gather.on_rank_0`'s copy, which is emptied so that each tensor can be freed early."""
    state = twin.state_dict(keep_vars=True)
    for module in list(twin.modules()):
        vars(module).clear()
    copies: dict[int, Tensor] = {}
    layers = {}
    for key in list(state):
        value = state[key]
        if isinstance(value, Layer):
            layers[key.removesuffix(MARK)] = state.pop(key)
        elif isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=_PACKED not in f".{key}")
            state[key] = copies[id(value)]
    return _Gathered(state, layers)


def _check_is_whole(state: Mapping[str, Any] | None) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"Rank 0 must pass a state dict, not {type(state).__name__}.")
    if has_shards(state):
        raise ValueError(
            "The state dict holds shards. Pass a whole one, as shardable.full_state_dict gives, or "
            "load this one with the model's own load_state_dict."
        )


def has_shards(state: Mapping[str, Any]) -> bool:
    return any(isinstance(value, DTensor | ShardedTensor) for value in state.values())


def layers_by_prefix(model: nn.Module) -> dict[str, Layer]:
    return {
        prefix.removesuffix(f"{CHILD}."): module.layer
        for prefix, module in wrappers.modules_by_prefix(model).items()
        if isinstance(module, Carrier)
    }


def in_library_format(model: nn.Module, state: Mapping[str, Any]) -> State:
    """A whole state dict of the prepared `model`, as `full_state_dict` would have given it."""
    if not is_prepared_format(state):
        return dict(state)
    layers = layers_by_prefix(model)
    given = {plain_name(key): value for key, value in state.items()}
    packed = {key for key in given if _PACKED in f".{key}"}
    if not any(ADAPTED in key for key in packed):  # as peft names the base model's entries
        layers = {prefix.replace(ADAPTED, "."): layer for prefix, layer in layers.items()}
    named = {layer for prefix, layer in layers.items() if _key(prefix, layer) in packed}
    # One name is enough for a layer that has two, as peft gives a GPTQ layer.
    layers = {p: each for p, each in layers.items() if each not in named or _key(p, each) in packed}
    _check_keys(packed, {_key(prefix, layer) for prefix, layer in layers.items()})
    return _export(_Gathered(given, layers))


def is_prepared_format(state: Collection[str]) -> bool:
    return any(_PACKED in f".{key}" for key in state)


def _key(prefix: str, layer: Layer) -> str:
    return f"{prefix}{CHILD}.{layer.layout.name}"


def _unpack(gathered: _Gathered, exporting: bool) -> dict[str, Unpacked]:
    """Take each layer's entries out of `gathered.state`, and leave the layer at its place."""
    state = gathered.state
    _check_not_meta(state)
    owners: dict[str, list[str]] = {prefix: [] for prefix in gathered.layers}
    for key in state:
        prefixes = [key[: i + 1] for i, letter in enumerate(key) if letter == "."]
        for prefix in owners.keys() & ["", *prefixes]:
            if gathered.layers[prefix].original.owns(key.removeprefix(prefix)):
                owners[prefix].append(key)
    unpacked = {}
    regions: dict[int, list[Tensor]] = {}
    for prefix, layer in gathered.layers.items():
        key = _key(prefix, layer)
        packed, state[key] = state[key], None
        if exporting or packed.dtype != layer.layout.dtype:
            layer.layout.check(packed, layer.label)
        others = {key.removeprefix(prefix): state.pop(key) for key in owners[prefix]}
        if id(layer.layout) in regions:  # tied layers have one layout
            unpacked[key] = Unpacked(layer, prefix, regions[id(layer.layout)], others)
        else:
            unpacked[key] = Unpacked.of(layer, prefix, packed, others)
            regions[id(layer.layout)] = unpacked[key].regions
    return unpacked


def _check_not_meta(state: Mapping[str, Any]) -> None:
    if meta := [key for key, value in state.items() if getattr(value, "is_meta", False)]:
        raise ValueError(f"{meta[0]} is on the meta device. Call model.to_empty first.")


def _join(layout: Layout, regions: list[Tensor]) -> Tensor:
    packed = torch.zeros(layout.size, dtype=torch.uint8, device="cpu")
    packed[: len(layout.header)] = layout.header_tensor()
    for place, region in zip(layout.regions, regions, strict=True):
        packed[place.start : place.stop] = region
    regions.clear()
    return packed.view(layout.dtype)


def _export(gathered: _Gathered) -> State:
    unpacked = _unpack(gathered, exporting=True)
    exported: State = OrderedDict()
    for key, value in gathered.state.items():
        if layer := unpacked.get(key):
            exported |= {
                plain_name(layer.prefix + name): v for name, v in layer.state_dict().items()
            }
        else:
            exported[plain_name(key)] = value
    return exported


def _import(model: nn.Module, gathered: _Gathered, given: Any, rename: Rename) -> State:
    if is_prepared_format(given):
        return _import_prepared(model, gathered, dict(given), rename)
    unpacked, state = _unpack(gathered, exporting=False), gathered.state
    names = {
        key: {name: plain_name(layer.prefix + name) for name in layer.state_dict()}
        for key, layer in unpacked.items()
    }
    plain = [key for key in state if key not in unpacked]
    given = _as_the_model_has_it(model, dict(given), {key: state[key] for key in plain}, rename)
    _check_keys(given, {*map(plain_name, plain), *(k for n in names.values() for k in n.values())})
    _copy_entries(given, state, plain)
    stale = []
    for key, layer in unpacked.items():
        stale += layer.load_({name: given[full] for name, full in names[key].items()})
    if stale:
        raise ValueError(
            f"The library's state dict has no values for {_some(stale)}, which would keep their "
            "old ones beside the new weights. Use torch.distributed.checkpoint, which holds all."
        )
    joined: dict[int, Tensor] = {}
    for key, layer in unpacked.items():
        layout = layer.layer.layout
        if id(layout) not in joined:
            joined[id(layout)] = _join(layout, layer.regions)
        state[key] = joined[id(layout)]
        state |= {layer.prefix + name: value for name, value in layer.others.items()}
    return state


def _import_prepared(model: nn.Module, gathered: _Gathered, given: State, rename: Rename) -> State:
    """Of a model that was prepared for either FSDP version."""
    state = gathered.state
    for prefix, layer in gathered.layers.items():
        for dtype in layout.DTYPES:
            theirs = replace(layer.layout, dtype=dtype)
            key = plain_name(f"{prefix}{CHILD}.{theirs.name}")
            if key in given:
                theirs.check(given[key], key)
                packed = given.pop(key).to("cpu", copy=True).view(torch.uint8)
                packed[: layout.HEADER_BYTES] = layer.layout.header_tensor()
                given[plain_name(_key(prefix, layer))] = packed.view(layer.layout.dtype)
                break
    given = _as_the_model_has_it(model, given, state, rename)
    _check_keys(given, set(map(plain_name, state)))
    _copy_entries(given, state, list(state))
    return state


def _as_the_model_has_it(model: nn.Module, given: State, state: State, rename: Rename) -> State:
    """A file has one name for tied weights, and transformers writes some under other names."""
    wanted = {plain_name(key): value for key, value in state.items()}
    rename(given, wanted)
    modules = wrappers.modules_by_prefix(model)
    tied: dict[Tensor, list[str]] = {}
    for key in wanted:
        path, dot, name = key.rpartition(".")
        if isinstance(tensor := getattr(modules.get(path + dot), name, None), Tensor):
            tied.setdefault(tensor, []).append(key)
    for keys in tied.values():
        if present := [key for key in keys if key in given]:
            given = dict.fromkeys(keys, given[present[0]]) | given
    return given


def _copy_entries(given: Mapping[str, Any], state: State, keys: list[str]) -> None:
    for key in keys:
        value = given[plain_name(key)]
        if isinstance(state[key], Tensor) and getattr(value, "shape", None) != state[key].shape:
            raise ValueError(
                f"{plain_name(key)} must be a tensor of shape {list(state[key].shape)} to be "
                "loaded."
            )
        state[key] = state[key].copy_(value) if isinstance(state[key], Tensor) else value


def _check_keys(given: Collection[str], expected: set[str]) -> None:
    if expected != set(given):
        missing, extra = _some(sorted(expected - set(given))), _some(sorted(set(given) - expected))
        raise ValueError(
            f"The state dict does not fit the model. Missing keys: {missing}. Unexpected keys: "
            f"{extra}. It must come from a model of the same structure, quantized the same way."
        )


def _some(keys: list[str]) -> str:
    return (", ".join(keys[:3]) or "none") + (f" and {len(keys) - 3} more" if keys[3:] else "")
