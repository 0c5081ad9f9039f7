"""A prepared layer saves and loads plainly. On request, it is the library's own layer again."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from .. import objects, torch_private
from ..torch_private import BUFFERS, LOAD, MODULES, PARAMETERS, SAVE
from . import attributes as routing
from .discovery import Slot

_METHODS = (SAVE, LOAD, "state_dict", "load_state_dict", "get_extra_state", "set_extra_state")


class Original:
    """Sets aside the library's methods and hooks for saving, which look for tensors now gone."""

    def __init__(self, label: str, parts: dict[str, nn.Module], slots: list[Slot]) -> None:
        self._label, self._parts, self._slots = label, parts, slots
        self._aside: dict[str, dict[str, Any]] = {}
        for path, part in parts.items():
            attributes = vars(part)
            children = {n: child for n, child in part.named_children() if child in parts.values()}
            own = {name: attributes[name] for name in _METHODS if name in attributes}
            self._aside[path] = own | torch_private.take_state_hooks(part) | {MODULES: children}
            if _saves_tensors_as_extra_state(part):  # those are among the bytes now
                attributes["get_extra_state"] = attributes["set_extra_state"] = _nothing
            attributes[SAVE] = partial(torch_private.save_plainly, part)
            attributes[LOAD] = partial(self.load_plainly, path)
            for name in ("state_dict", "load_state_dict"):
                if name in own or getattr(type(part), name) is not getattr(nn.Module, name):
                    attributes[name] = partial(getattr(nn.Module, name), part)

    def load_plainly(self, path: str, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # With strict=False these keys would be passed over, and the old weights would stay.
        for slot in self._slots:
            if slot.part == path and prefix + slot.name in state:
                rest[-1].append(
                    f"Loading {prefix}{slot.name} this way is not supported, as {self._label} is "
                    "prepared for sharding. Use shardable.load_full_state_dict_."
                )
        torch_private.load_plainly(self._parts[path], state, prefix, *rest)

    @contextlib.contextmanager
    def restored(self, values: list[Any], others: dict[str, Any]) -> Iterator[nn.Module]:
        """The layer as it was before preparing and sharding, less submodules that are not parts.

        `others` has whole values for the entries that are not carried, such as the bias.
        """
        before = {path: (type(part), dict(vars(part))) for path, part in self._parts.items()}
        try:
            for path in self._parts:
                self._restore(path, values, others)
            yield self._parts[""]
        finally:
            for path, part in self._parts.items():
                vars(part).clear()
                part.__class__, attributes = before[path]
                vars(part).update(attributes)

    def values(self) -> list[Any]:
        """What the slots hold, inside `restored`."""
        found = []
        for slot in self._slots:
            attributes = vars(self._parts[slot.part])
            found.append((attributes[slot.table] if slot.table else attributes).get(slot.name))
        return found

    def _restore(self, path: str, values: list[Any], others: dict[str, Any]) -> None:
        attributes = vars(self._parts[path])
        self._parts[path].__class__ = routing.library_class(self._parts[path])
        tables = {table: dict(attributes[table]) for table in (PARAMETERS, BUFFERS)}
        for name in (*_METHODS, routing.LINK):
            attributes.pop(name, None)
        for key, value in others.items():
            part, _, name = key.rpartition(".")
            if part == path and name != torch_private.EXTRA_STATE:
                attributes.pop(name, None)  # FSDP1 keeps its views there
                tables[BUFFERS if name in tables[BUFFERS] else PARAMETERS][name] = value
        for slot, value in zip(self._slots, values, strict=True):
            if slot.part == path:
                (tables[slot.table] if slot.table else attributes)[slot.name] = value
        attributes.update(tables | self._aside[path])

    def owns(self, key: str) -> bool:
        """Whether a key of the prepared layer's state dict is of the layer or one of its parts."""
        return objects.dotted(tuple(key.split(".")[:-1])) in self._parts


def _saves_tensors_as_extra_state(part: nn.Module) -> bool:
    has_any = type(part).get_extra_state is not nn.Module.get_extra_state
    return has_any and bool(objects.tensors(part.get_extra_state()))


def _nothing(*args: Any) -> None:
    return None
