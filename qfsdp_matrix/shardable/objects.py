"""Walks and copies the objects that a library keeps a weight in, knowing none of their classes."""

import copy
import enum
import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

Path = tuple[Any, ...]

_SIMPLE = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
# A weight may point at these, but what they hold is not the weight's.
_FOREIGN = (
    nn.Module,
    type,
    enum.Enum,
    logging.Logger,
    functools.partial,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
)


@functools.cache
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("_Absent__")
    }


def contents(value: Any) -> dict[Any, Any]:
    """The items of a container, or the attributes of anything else. Not to be written to."""
    cls: type = type(value)
    if cls in _SIMPLE or isinstance(value, _FOREIGN):
        return {}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    found: dict[Any, Any] = getattr(value, "__dict__", {})
    if slots := _slots(cls):
        return found | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def walk(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Everything inside `value`, in an order that does not depend on how it was built.

    An object that is reached twice is given twice, and opened once.
    """
    seen = set() if seen is None else seen
    yield path, value
    if (inside := contents(value)) and id(value) not in seen:
        seen.add(id(value))
        for key in sorted(inside, key=str):
            yield from walk(inside[key], (*path, key), seen)


def tensors(value: Any) -> list[Tensor]:
    """Each tensor inside `value` once, and `value` itself if it is one, in no promised order."""
    found, seen, pending = [], set(), [value]
    while pending:
        item = pending.pop()
        if type(item) not in _SIMPLE and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, Tensor):
                found.append(item)
            pending += contents(item).values()
    return found


def rebuilt(value: Any, make: Callable[[Any], Tensor], made: dict[int, Any] | None = None) -> Any:
    """A copy of `value` with `make(tensor)` for each tensor, which gets that tensor's attributes.

    Parts that hold no tensor are shared with `value`. What was one object stays one object.
    """
    made = {} if made is None else made
    if id(value) in made:
        return made[id(value)]
    twin: Any
    if isinstance(value, Tensor):
        twin = make(value)
    elif not tensors(value):
        return value
    elif isinstance(value, tuple):
        items = [rebuilt(item, make, made) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, dict | list):
        twin = copy.copy(value)
    else:
        twin = (type(value) if isinstance(value, types.SimpleNamespace) else object).__new__(
            type(value)
        )
    made[id(value)] = twin
    cls: type = type(twin)
    slots = _slots(cls)
    table = twin if isinstance(twin, dict | list) else getattr(twin, "__dict__", {})
    for key, item in contents(value).items():
        new = item if type(item) in _SIMPLE else rebuilt(item, make, made)
        if key in slots:
            slots[key].__set__(twin, new)
        else:
            table[key] = new
    return twin


def dotted(path: Path) -> str:
    return ".".join(str(part) for part in path if part != "")
