"""Walks and copies the objects that a library keeps a weight in, knowing none of their classes."""

import contextlib
import copy
import enum
import functools
import logging
import operator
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


@functools.lru_cache(maxsize=1024)
def _is_closed(cls: type) -> bool:
    return cls in _SIMPLE or issubclass(cls, _FOREIGN)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        # Placeholder's own slots are no part of the tensor that it stands for.
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("_Placeholder__")
    }


def contents(value: Any) -> dict[Any, Any]:
    """The items of a container, or the attributes of anything else. Not to be written to."""
    cls: type = type(value)
    if _is_closed(cls):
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


class Copy:
    """A copy of `value` with `make(tensor)` for each tensor, which gets that tensor's attributes.

    Only the objects on the way to a tensor are copied, and the rest are shared. What was one
    object stays one object.
    """

    def __init__(self, value: Any, make: Callable[[Any], Tensor]) -> None:
        self._holders = {id(item) for _, item in walk(value) if tensors(item)}
        self._make = make
        self._made: dict[int, Any] = {}
        # Each place where the copy holds a tensor or something on the way to one: the function
        # that reads it, what is read from, the name or key, and what should be found.
        self._links: list[tuple[Callable[[Any, Any], Any], Any, Any, Any]] = []
        # Each object's attributes beside those of its copy.
        self._pairs: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.tensors: list[Tensor] = []
        self.value = self._copy(value) if id(value) in self._holders else copy.copy(value)

    def is_intact(self) -> bool:
        """Whether each of the copy's tensors is still in its place."""
        try:
            for read, twin, key, item in self._links:
                if read(twin, key) is not item:
                    return False
        except (AttributeError, LookupError):
            return False
        return True

    def holds_all(self) -> bool:
        """Whether the copy still holds all the tensors that it was given, wherever they are now."""
        return set(map(id, tensors(self.value))).issuperset(map(id, self.tensors))

    def share_settings(self, to_copy: bool) -> None:
        """Give the copy the original's numbers, flags and names as they are now, or the reverse."""
        for original, twin in self._pairs:
            source, target = (original, twin) if to_copy else (twin, original)
            for name, value in source.items():
                if type(value) in _SIMPLE and type(target.get(name)) in _SIMPLE:
                    target[name] = value

    def _copy(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        cls: Any = type(value)
        twin: Any
        if isinstance(value, Tensor):
            twin = self._make(value)
            self.tensors.append(twin)
        elif isinstance(value, tuple):
            items = [self._copy(item) if id(item) in self._holders else item for item in value]
            return cls(*items) if hasattr(value, "_fields") else cls(items)
        elif isinstance(value, dict | list):
            twin = copy.copy(value)
        else:  # not by copy.copy, which a library may have taught to do more
            twin = (cls if isinstance(value, types.SimpleNamespace) else object).__new__(cls)
        self._made[id(value)] = twin
        cls = type(twin)
        slots = _slots(cls)
        table: Any = twin if isinstance(twin, dict | list) else getattr(twin, "__dict__", {})
        if not isinstance(twin, list):
            self._pairs.append(
                (value if isinstance(twin, dict) else getattr(value, "__dict__", {}), table)
            )
        read: Any = operator.getitem if table is twin else getattr
        for key, item in contents(value).items():
            if id(item) in self._holders:
                item = self._copy(item)
                self._links.append((read, twin, key, item))
            if key in slots:
                slots[key].__set__(twin, item)
            else:
                table[key] = item
        return twin


def dotted(path: Path) -> str:
    return ".".join(str(part) for part in path if part != "")


def is_a(value: object, package: str, *names: str) -> bool:
    """`isinstance` for a package that need not be installed. With no name, any of its classes."""
    cls: type = type(value)
    known = ancestry(cls).get(package)
    return known is not None and (not names or not known.isdisjoint(names))


@functools.lru_cache(maxsize=256)
def ancestry(cls: type) -> dict[str, set[str]]:
    """The names of `cls` and its bases, by package."""
    found: dict[str, set[str]] = {}
    for base in cls.__mro__:
        found.setdefault(base.__module__.partition(".")[0], set()).add(base.__name__)
    return found


@contextlib.contextmanager
def replaced(target: object, **attributes: Any) -> Iterator[None]:
    """For the time of the block, `target` has these in its own `__dict__`."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
