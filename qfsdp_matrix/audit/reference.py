"""The job's own reference: its quantized layers as they were just before sharding."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import inventory, tensors, torch_private
from .inventory import Inventory
from .record import Comparison

_MOST_COPIES = 3
_SETTINGS = (bool, int, float, str, torch.dtype)


@dataclass
class Before:
    """A quantized layer, when FSDP was given it."""

    size: int
    is_trained: bool
    is_prepared: bool


@dataclass
class _Twin:
    module: nn.Module | None
    """None once it has been compared, or cannot be."""
    comparison: Comparison
    state: Any = None
    """Of the real layer, just after sharding."""


class Reference:
    def __init__(self) -> None:
        self.layers: weakref.WeakKeyDictionary[nn.Module, Before] = weakref.WeakKeyDictionary()
        self.from_quantized_files: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._twins: weakref.WeakKeyDictionary[nn.Module, _Twin] = weakref.WeakKeyDictionary()
        self._kinds: set[Any] = set()
        self._takes_copies = True

    def before_sharding(self, model: nn.Module) -> None:
        by_kind: dict[Any, list[nn.Module]] = {}
        for layer in model.modules():
            if layer in self.layers or torch_private.is_managed(layer):
                continue
            if (codes := _codes(layer)) is not None:
                self.layers[layer] = Before(_size(layer), codes.requires_grad, _is_prepared(layer))
                by_kind.setdefault((type(layer), type(codes), codes.dtype), []).append(layer)
        for kind, layers in by_kind.items():
            if self._takes_copies and kind not in self._kinds and len(self._kinds) < _MOST_COPIES:
                self._kinds.add(kind)
                # Not the first, which may be in an unused vision tower, nor a head, which is huge.
                usual = sorted(self.layers[layer].size for layer in layers)[(len(layers) - 1) // 2]
                chosen = [layer for layer in layers if self.layers[layer].size == usual][-1]
                self._twins[chosen] = _twin_of(chosen, model)

    def after_sharding(self, model: nn.Module) -> None:
        new = [(layer, twin) for layer, twin in self._twins.items() if twin.state is None]
        held = Inventory(model) if new else None
        for layer, twin in new:
            assert held is not None
            twin.state = _state(layer, held)

    def before_first_forward(self, held: Inventory) -> None:
        for layer in held.paths.keys() & self._twins.keys():
            twin = self._twins[layer]
            if twin.module is not None and twin.state != _state(layer, held):
                _give_up(twin, "it was loaded or changed after sharding")

    def before_first_step(self) -> None:
        for layer, twin in self._twins.items():
            if twin.module is not None and any(p.requires_grad for p in layer.parameters()):
                _give_up(twin, "it did not run before it was trained")

    def after_call(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        twin = self._twins.get(layer)
        if twin is None or twin.module is None or output is None:
            return
        module, twin.module = twin.module, None
        try:
            with torch_private.unwatched():
                twin.comparison.difference = _compare(layer, module, args, kwargs, output)
            twin.comparison.obstacle = None
        except _NotComparable as reason:
            twin.comparison.obstacle = str(reason)
        except Exception as error:  # the library's, about a copy that the job would never make
            twin.comparison.obstacle = f"its copy raised {type(error).__name__}"

    def comparisons(self, held: Inventory) -> list[Comparison]:
        found = []
        for layer, twin in self._twins.items():
            if layer in held.paths:
                twin.comparison.layer = held.paths[layer] or "the model"
                found.append(twin.comparison)
        return found

    def drop_copies(self) -> None:
        self._twins.clear()
        self._takes_copies = False


class _NotComparable(Exception):
    pass


def _give_up(twin: _Twin, obstacle: str) -> None:
    twin.module, twin.comparison.obstacle = None, obstacle


def _is_prepared(layer: nn.Module) -> bool:
    return hasattr(layer, "shardable") and isinstance(layer.shardable, nn.Module)


def _codes(layer: nn.Module) -> Tensor | None:
    """The quantized weight, if the module is a layer that has one."""
    if type(layer).__name__ in ("Carrier", "ParametrizationList"):  # which are not called
        return None
    holders = [layer.get_submodule("shardable")] if _is_prepared(layer) else [layer]
    holders += getattr(layer, "parametrizations", {}).values()
    for holder in holders:
        for parameter in holder.parameters(recurse=False):
            is_packed = not parameter.requires_grad and tensors.is_packed_in_floats(parameter)
            leaves = tensors.leaves(torch_private.local(parameter))
            if is_packed or _is_prepared(layer) or any(map(tensors.has_codes_dtype, leaves)):
                return parameter
    buffers = layer.named_buffers(recurse=False)
    return next((each for name, each in buffers if inventory.is_buffer_of_codes(name, each)), None)


def _held(layer: nn.Module) -> list[Tensor]:
    return tensors.leaves([*map(torch_private.local, layer.parameters()), *layer.buffers()])


def _size(layer: nn.Module) -> int:
    by_storage = {torch_private.storage_id(each): each.nbytes for each in _held(layer)}
    return sum(by_storage.values())


def _twin_of(layer: nn.Module, model: nn.Module) -> _Twin:
    twin = _Twin(None, Comparison(""))
    if any(tensor.is_meta for tensor in _held(layer)):
        _give_up(twin, "it was on the meta device when it was sharded")
    elif any(torch_private.local(p) is not p for p in layer.parameters()):
        _give_up(twin, "it is split by tensor parallel")
    else:
        # A hook or a back reference must not bring the rest of the model along.
        memo: dict[int, Any] = {id(m): m for m in set(model.modules()) - set(layer.modules())}
        memo |= {id(hooks): type(hooks)() for hooks in torch_private.call_hooks(layer)}
        try:
            memo |= {id(p): _copy_of(p, memo) for p in layer.parameters() if _has_no_own_copy(p)}
            twin.module = copy.deepcopy(layer, memo)
            twin.comparison.digest = tensors.digest(_held(layer))
        except Exception as error:
            _give_up(twin, f"copying it raised {type(error).__name__}")
    return twin


def _has_no_own_copy(parameter: Tensor) -> bool:
    """torch would call the subclass as if it took a `Parameter`'s arguments."""
    kind = type(parameter)
    return kind is not nn.Parameter and kind.__deepcopy__ is nn.Parameter.__deepcopy__


def _copy_of(parameter: Tensor, memo: dict[int, Any]) -> Tensor:
    made = torch_private.as_class(parameter.data.clone(), type(parameter), parameter.requires_grad)
    vars(made).update(copy.deepcopy(vars(parameter), memo))
    return made


def _state(layer: nn.Module, held: Inventory) -> Any:
    """What a load, a calibration or another quantization would change."""
    parts = set(layer.modules())
    data = [held.data(key) for key, (_, module) in held.parameters.items() if module in parts]
    data += [w.tensor for w in held.wholes.values() if w.module in parts and w.kind == "buffer"]
    settings = [
        {n: v for n, v in vars(part).items() if isinstance(v, _SETTINGS) and _is_a_setting(n)}
        for part in layer.modules()
    ]
    return type(layer).__name__.removeprefix("FSDP"), tensors.digest(data), settings


def _is_a_setting(name: str) -> bool:
    return name != "training" and "fsdp" not in name and name not in torch_private.MODULE_INTERNALS


def _compare(layer: nn.Module, twin: nn.Module, args: Any, kwargs: Any, output: Any) -> float:
    actual = _first_tensor(output)
    if any(tensor.device != actual.device for tensor in _held(twin)):
        twin.to(actual.device)
    twin.train(layer.training)
    _cast_like_(twin, layer)
    args, kwargs = torch_private.map_tensors(_detached, (args, kwargs))
    gpus = [] if actual.is_cpu else [actual.device]
    # Activation checkpointing must not count what the copy saves.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.random.fork_rng(gpus, device_type=actual.device.type), unhooked:
        before = _random_state(actual.device)
        expected = _first_tensor(twin.forward(*args, **kwargs)).detach().float()
        if not torch.equal(before, _random_state(actual.device)):
            raise _NotComparable("its forward draws random numbers")
    if not expected.isfinite().all() or not expected.any():
        raise _NotComparable("its input was not finite, or gave only zeros")
    difference = (actual.detach().float() - expected).norm() / expected.norm()
    return float(difference.nan_to_num(1e30, 1e30))


def _cast_like_(twin: nn.Module, layer: nn.Module) -> None:
    """Mixed precision may cast numbers, such as a bias. It may not cast codes."""
    for name, ours in list(twin.named_parameters(recurse=False)):
        dtype = getattr(getattr(layer, name, None), "dtype", ours.dtype)
        is_codes = tensors.has_codes_dtype(ours) or tensors.is_packed_in_floats(ours)
        if dtype != ours.dtype and not is_codes:
            setattr(twin, name, nn.Parameter(ours.detach().to(dtype), ours.requires_grad))


def _first_tensor(output: Any) -> Tensor:
    first = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(first, Tensor):
        raise _NotComparable("it returns no tensor")
    return first


def _detached(tensor: Tensor) -> Tensor:
    """A library may choose its kernel by whether the input needs a gradient."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
