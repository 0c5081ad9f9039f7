"""`full_state_dict` and `load_full_state_dict_`: the model in its library's own format."""

import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from . import gather, hugging_face, layout, units
from .carrier import Carrier
from .convert import Unpacked
from .find import CHILD
from .layer import Layer
from .layout import Layout
from .ranks import Ranks
from .units import plain_name

_PACKED = f".{CHILD}.v"


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """What the unprepared, unsharded model's `state_dict()` would give, on rank 0's CPU.

    Every rank calls it. The others get an empty dict, and never hold more than one tensor whole,
    or under FSDP1 the units that enclose it.
    """
    model = units.outermost(model)
    return Ranks(model).on_rank_0(_export, gather.gather(model)) or {}


@torch.no_grad()
def load_full_state_dict_(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Load a whole state dict in place: the library's, or the prepared model's own.

    Every rank calls it, and only rank 0's `state` is read. If that does not fit the model, every
    rank raises and nothing has been changed.
    """
    model = units.outermost(model)
    ranks = Ranks(model)
    ranks.each(units.end_interrupted_pass_, model)
    converted = ranks.on_rank_0(_import, model, gather.gather(model), state)
    gather.scatter_(model, converted or {}, ranks)


def in_library_format(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """A whole state dict of the prepared `model`, as `full_state_dict` would have given it."""
    if not _is_prepared_format(state):
        return dict(state)
    layers = {
        prefix.removesuffix(f"{CHILD}."): module.layer
        for prefix, module in units.modules_by_prefix(model).items()
        if isinstance(module, Carrier)
    }
    given = {plain_name(key): value for key, value in state.items()}
    packed = {key for key in given if _PACKED in f".{key}"}
    _check_keys(packed, {_key(prefix, layer) for prefix, layer in layers.items()})
    return _export(gather.Gathered(given, layers))


def _is_prepared_format(state: Mapping[str, Any]) -> bool:
    return any(_PACKED in f".{key}" for key in state)


def _key(prefix: str, layer: Layer) -> str:
    return f"{prefix}{CHILD}.{layer.layout.name}"


def _unpack(gathered: gather.Gathered, exporting: bool) -> dict[str, Unpacked]:
    """Take each layer's entries out of `gathered.state`, and leave the layer at its place."""
    state = gathered.state
    _check_not_meta(state)
    owners: dict[str, list[str]] = {prefix: [] for prefix in gathered.layers}
    for key in state:
        prefixes = [key[: i + 1] for i, letter in enumerate(key) if letter == "."]
        for prefix in owners.keys() & ["", *prefixes]:
            if gathered.layers[prefix].ways.owns(key.removeprefix(prefix)):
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


def _export(gathered: gather.Gathered) -> dict[str, Any]:
    unpacked = _unpack(gathered, exporting=True)
    exported: dict[str, Any] = OrderedDict()
    for key, value in gathered.state.items():
        if layer := unpacked.get(key):
            exported |= {
                plain_name(layer.prefix + name): v for name, v in layer.state_dict().items()
            }
        else:
            exported[plain_name(key)] = value
    return exported


def _import(
    model: nn.Module, gathered: gather.Gathered, given: Mapping[str, Any] | None
) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"Rank 0 must pass a state dict, not {type(given).__name__}.")
    if _is_prepared_format(given):
        return _import_prepared(model, gathered, dict(given))
    unpacked, state = _unpack(gathered, exporting=False), gathered.state
    names = {
        key: {name: plain_name(layer.prefix + name) for name in layer.state_dict()}
        for key, layer in unpacked.items()
    }
    plain = [key for key in state if key not in unpacked]
    given = _as_the_model_has_it(model, dict(given), {key: state[key] for key in plain})
    _check_keys(given, {*map(plain_name, plain), *(k for n in names.values() for k in n.values())})
    _copy_entries(given, state, plain)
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


def _import_prepared(
    model: nn.Module, gathered: gather.Gathered, given: dict[str, Any]
) -> dict[str, Any]:
    """As `accelerator.save_model` writes it, under either generation."""
    state = gathered.state
    _check_not_meta(state)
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
    given = _as_the_model_has_it(model, given, state)
    _check_keys(given, set(map(plain_name, state)))
    _copy_entries(given, state, list(state))
    return state


def _as_the_model_has_it(
    model: nn.Module, given: dict[str, Any], state: dict[str, Any]
) -> dict[str, Any]:
    """A file has one name for tied weights, and transformers writes some under other names."""
    wanted = {plain_name(key): value for key, value in state.items()}
    hugging_face.undo_conversions(model, given, wanted)
    modules = units.modules_by_prefix(model)
    tied: dict[Tensor, list[str]] = {}
    for key in wanted:
        path, dot, name = key.rpartition(".")
        if isinstance(tensor := getattr(modules.get(path + dot), name, None), Tensor):
            tied.setdefault(tensor, []).append(key)
    for keys in tied.values():
        if present := [key for key in keys if key in given]:
            given = dict.fromkeys(keys, given[present[0]]) | given
    return given


def _copy_entries(given: Mapping[str, Any], state: dict[str, Any], keys: list[str]) -> None:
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
