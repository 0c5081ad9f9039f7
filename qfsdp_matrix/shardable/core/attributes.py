"""Routes the attributes that held a layer's tensors to the `Layer` that now carries them.

Only a class can see an attribute being read, so such a module gets a subclass of its library's
class, with the same name. `fully_shard` and `torch.nn.utils.parametrize` do likewise.
"""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from ..torch_private import BUFFERS, PARAMETERS

if TYPE_CHECKING:
    from .layer import Layer

# In a module's __dict__: its `Layer`, and the index of each carried attribute among its values.
LINK = "_shardable_link"
_Link = tuple["Layer", dict[str, int]]


class Routed(nn.Module):
    """Comes after the library's classes, so that their own `__getattr__` still has the last word.

    modelopt's dequantizes the weight on its way out.
    """

    def __getattr__(self, name: str) -> Any:
        attributes = self.__dict__
        if LINK not in attributes:  # while it is being copied
            return super().__getattr__(name)
        # What was put straight into a table comes first. This also answers for the bias.
        if (parameter := attributes[PARAMETERS].get(name)) is not None:
            return parameter
        link: _Link = attributes[LINK]
        layer, indices = link
        if name not in indices or attributes[BUFFERS].get(name) is not None:
            return super().__getattr__(name)
        weights = layer.weights
        values = weights.views.values if weights.calls and weights.views else weights.current()
        value = values[indices[name]]
        if value is DELETED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._write_if_carried(name, value):
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not self._write_if_carried(name, DELETED):
            super().__delattr__(name)

    def register_parameter(self, name: str, param: Any) -> None:
        if not self._write_if_carried(name, param):
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        if not self._write_if_carried(name, tensor):
            super().register_buffer(name, tensor, persistent)

    def _write_if_carried(self, name: str, value: Any) -> bool:
        link: _Link | None = self.__dict__.get(LINK)
        if link is None:
            return False
        layer, indices = link
        if name in indices:
            layer.assign(indices[name], value)
        else:
            layer.note_assignment(self, name, value)
        return name in indices

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would look the class up by its name, and find the library's."""
        names = tuple(vars(self)[LINK][1])
        return _empty, (library_class(self), names), self.__getstate__()


DELETED = object()


def route_(module: nn.Module, layer: "Layer", indices: dict[str, int]) -> None:
    cls: type = type(module)
    module.__class__ = _subclass(cls, tuple(indices))
    vars(module)[LINK] = layer, indices


def library_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before it was prepared."""
    cls: type[nn.Module] = getattr(type(module), "_library_class", type(module))
    return cls


@functools.cache
def _subclass(cls: type[nn.Module], names: Iterable[str]) -> type[nn.Module]:
    members: dict[str, Any] = {"__module__": cls.__module__, "_library_class": cls}
    for name in names:
        # A property is quicker, and a default on the class would be found ahead of __getattr__.
        if cls.__getattr__ is nn.Module.__getattr__ or hasattr(cls, name):
            members[name] = _property(name)
    bases = (Routed,) if cls is nn.Module else (cls, Routed)
    return type(cls.__name__, bases, members)


def _property(name: str) -> property:
    return property(lambda module: Routed.__getattr__(module, name))


def _empty(cls: type, names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_subclass(cls, names))
