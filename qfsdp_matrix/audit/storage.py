"""Watches a job's saves and loads, which may come long before or after the watched steps."""

import hashlib
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from . import inventory, tensors, torch_private
from .calls import Call
from .inventory import Inventory
from .record import Storage

_DEEPEST = 4
# The parts of a parameter's name that peft, a wrapper or a user's own nesting adds or drops.
_OPTIONAL = {"base_model", "model", "module", "default", "modules_to_save", "weight"}


class StorageWatcher:
    def __init__(self) -> None:
        self._seen = Storage()
        self._lossy: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lossy_names: set[str] = set()
        self._trained_sizes: dict[str, int] = {}
        # Whether the base model's state dict was taken, and has not turned out to be for less.
        self._is_taken = False
        self._restored: set[str] = set()
        self._read: set[str] = set()
        self.writes = 0

    def record(self) -> Storage:
        base_saved = self._seen.base_saved or self._is_taken
        restored = self._restored | self._read & self._trained_sizes.keys()
        return replace(self._seen, base_saved=base_saved, restored=len(restored))

    def learn(self, held: Inventory, lost: list[str]) -> None:
        """`lost` names the tensors that the model's state dict lacks."""
        for module in {held.wholes[key].module for key in lost if key in held.wholes}:
            self._lossy.add(module)
            self._lossy_names.add(_short(held.paths[module]))
        for key, shard in held.shards.items():
            if shard.parameter.requires_grad and shard.ways > 1:
                self._trained_sizes[_short(key)] = shard.numel

    def note_accelerate(self) -> None:
        self._seen.by_accelerate = True

    # Each of these is told of a call of its name, once that has returned.

    def state_dict(self, call: Call) -> None:
        self._is_taken |= any(module in self._lossy for module in call.args[0].modules())

    def take_adapters(self, call: Call) -> None:
        self._is_taken = False

    def write_distributed(self, call: Call) -> dict[str, Tensor]:
        entries = {name: t for state in call.given(Mapping) for name, t in _entries(state)}
        self.writes += bool(entries)
        if not self._lossy_names.isdisjoint(entries):
            self._seen.base_saved = True
        elif not self._trained_sizes.keys().isdisjoint(entries):
            self._is_taken = False
        return entries

    def write_file(self, call: Call) -> None:
        parts = [
            name for name, t in self.write_distributed(call).items() if self._is_a_part(name, t)
        ]
        if parts:
            paths = [os.path.abspath(path) for path in call.given(str | os.PathLike)]
            self._seen.shards_written = parts[:2]
            self._seen.shard_files = [
                hashlib.sha256(os.fsencode(p)).hexdigest()[:12] for p in paths
            ]

    def read_distributed(self, call: Call) -> None:
        """It may load straight into the model's own tensors."""
        self._is_taken = False
        for state in call.given(Mapping):
            entries = _entries(state)
            self._read |= {name for name, tensor in entries if hasattr(tensor, "placements")}

    def load_model(self, call: Call) -> None:
        model, states = call.args[0], call.given(Mapping)
        self._is_taken = False
        if not states or not inventory.is_parallel(model):
            return
        optional = set(getattr(model, "peft_config", ()))
        offered = {_short(key, optional) for key in states[0]}
        missing = {_short(key, optional) for key in call.result.missing_keys}
        trained = Inventory(model).trained()
        names = {key: _short(key, optional) for key in trained if _short(key, optional) in offered}
        dropped = {key for key, name in names.items() if name in missing}
        self._restored |= {name for key, name in names.items() if key not in dropped}
        self._seen.dropped = sorted(set(self._seen.dropped) - names.keys() | dropped)

    def load_optimizer(self, call: Call) -> None:
        for optimizer in call.given(torch.optim.Optimizer):
            groups = optimizer.param_groups
            keeps_moments = any("eps" in group or group.get("momentum") for group in groups)
            trained = [p for group in groups for p in group["params"] if p.requires_grad]
            if keeps_moments and any(torch_private.local(p).numel() for p in trained):
                values = (value for state in optimizer.state.values() for value in state.values())
                moments = (value for value in values if isinstance(value, Tensor) and value.ndim)
                self._seen.optimizer_restored = not all(map(tensors.is_zero, moments))

    def save_model(self, call: Call, writes_before: int) -> None:
        is_for_a_checkpoint = call.kwargs.get("_internal_call") or call.args[2:3] == (True,)
        self._seen.empty_saves += self.writes == writes_before and not is_for_a_checkpoint

    def _is_a_part(self, name: str, tensor: Tensor) -> bool:
        return torch_private.ways(tensor) > 1 or tensor.numel() < self._trained_sizes.get(name, 0)


def _short(key: str, optional: Any = ()) -> str:
    parts = inventory.plain(key).split(".")
    return ".".join(part for part in parts if part not in _OPTIONAL and part not in optional)


def _entries(state: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a state dict, or of those inside a checkpoint, by their short names."""
    for key, value in state.items():
        if isinstance(value, Tensor):
            yield _short(str(key)), value
        elif isinstance(value, Mapping) and depth < _DEEPEST:
            yield from _entries(value, depth + 1)
