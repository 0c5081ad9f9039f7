"""Catches a library that keeps its weight during a call, which sharding would undo."""

from typing import Any

from torch import Tensor, nn

from .. import objects, torch_private
from . import layout
from .views import Views


class _Unset:
    """A class, so that it is still itself in a copy of the model."""


class Guard:
    def __init__(self, label: str, module: nn.Module) -> None:
        self._label, self._module = label, module
        self.assigned: list[tuple[nn.Module, str, Any]] = []
        """The attributes that the calls in progress have given tensors, and their old values."""
        # The same for earlier calls, which may have worked those tensors out from the weights.
        self._caches: dict[tuple[nn.Module, str], Any] = {}

    def note(self, part: nn.Module, name: str, value: Any) -> None:
        """Before an assignment during a call."""
        if objects.tensors(value):
            self.assigned.append((part, name, getattr(part, name, _Unset)))

    def inspect(self, views: Views, call: Any) -> None:
        """`call` holds the arguments and the result, which a layer is free to remember."""
        passed = set(map(id, torch_private.leaves(call)))
        assigned, self.assigned = self.assigned, []
        for part, name, earlier in assigned:
            new = [t for t in objects.tensors(getattr(part, name, None)) if id(t) not in passed]
            if any(self._is_of_the_weight(tensor, views) for tensor in new):
                _put_back(part, name, earlier)  # or the next call would find its cache, and pass
                raise refusal(self._label, f"keeps its weight in {name}")
            if new and name in vars(part):
                self._caches.setdefault((part, name), earlier)

    def drop_caches(self) -> None:
        while self._caches:
            (part, name), earlier = self._caches.popitem()
            _put_back(part, name, earlier)

    def _is_of_the_weight(self, tensor: Tensor, views: Views) -> bool:
        """A view of the gathered bytes, or what looks like a dequantized copy."""
        if torch_private.is_wrapper(tensor):
            return False  # its own tensors have their turn
        if layout.storage(tensor) is views.place.storage:
            return True
        sides = [getattr(self._module, name, 0) for name in ("in_features", "out_features")]
        shapes = sorted(sides), sorted(max(views.copy.tensors, key=Tensor.numel).shape)
        return tensor.ndim > 1 and not tensor.requires_grad and sorted(tensor.shape) in shapes


def refusal(label: str, deed: str) -> NotImplementedError:
    return NotImplementedError(
        f"Sharding {label} is not supported: its forward {deed}, and FSDP gathers the original "
        "bytes for every call. Finish any repacking or calibration before prepare_ and turn off "
        "caching, or call prepare_ only on the other parts of the model."
    )


def _put_back(part: nn.Module, name: str, earlier: Any) -> None:
    if earlier is not _Unset:
        setattr(part, name, earlier)
    elif hasattr(part, name):
        delattr(part, name)
