"""Catches a library that changes or keeps its weight during a call, which sharding would undo."""

from typing import Any, NoReturn

from torch import Tensor, nn

from . import objects, torch_private
from .find import Slot
from .torch_private import BUFFERS


class Guard:
    """Made just before the library's forward, with the objects that it is about to be given."""

    def __init__(
        self, label: str, parts: dict[str, nn.Module], slots: list[Slot], values: list[Any]
    ) -> None:
        self._label, self._parts, self._slots, self._values = label, parts, slots, values
        self._tensors = objects.tensors(values)
        self._states = _states(self._tensors)
        self._attributes = self._loose_tensors()

    def check(self, call: Any) -> None:
        """`call` holds the arguments and the result, which a layer is free to remember."""
        for slot, value in zip(self._slots, self._values, strict=True):
            attributes = vars(self._parts[slot.part])
            if (attributes[slot.table] if slot.table else attributes).get(slot.name) is not value:
                self._refuse(f"replaces its {objects.dotted(slot[:2])}")
        kept = set(map(id, objects.tensors(self._values)))
        if not kept.issuperset(map(id, self._tensors)) or _states(self._tensors) != self._states:
            self._refuse("rewrites one of its frozen tensors")
        for (part, name), tensor in self._loose_tensors().items():
            new = self._attributes.get((part, name)) is not tensor
            if new and all(tensor is not item for item in torch_private.leaves(call)):
                self._check_new(part, name, tensor)

    def _check_new(self, part: str, name: str, tensor: Tensor) -> None:
        layer = self._parts[""]
        largest = max(self._tensors, key=Tensor.numel)
        features = [getattr(layer, side, 0) for side in ("in_features", "out_features")]
        whole = tensor.ndim > 1 and sorted(tensor.shape) in (
            sorted(features),
            sorted(largest.shape),
        )
        if (whole and not tensor.requires_grad) or _storages([tensor]) & _storages(self._tensors):
            # Or the next call would find it there, and nothing would be new.
            attributes = vars(self._parts[part])
            (attributes if name in attributes else attributes[BUFFERS])[name] = None
            self._refuse(f"keeps its weight in {objects.dotted((part, name))}")

    def _loose_tensors(self) -> dict[tuple[str, str], Tensor]:
        return {
            (path, name): value
            for path, part in self._parts.items()
            for table in (vars(part), vars(part)[BUFFERS])
            for name, value in table.items()
            if isinstance(value, Tensor)
        }

    def _refuse(self, deed: str) -> NoReturn:
        raise NotImplementedError(
            f"Sharding {self._label} is not supported: its forward {deed}, and FSDP gathers the "
            "original bytes for every call. Finish any repacking or calibration before prepare_ "
            "and turn off caching, or call prepare_ only on the other parts of the model."
        )


def _states(tensors: list[Tensor]) -> list[Any]:
    with torch_private.unintercepted():
        return [
            (torch_private.write_count(tensor), tensor.shape, tensor.dtype, _address(tensor))
            for tensor in tensors
        ]


def _address(tensor: Tensor) -> int:
    return 0 if torch_private.is_wrapper(tensor) else tensor.data_ptr()


def _storages(tensors: list[Tensor]) -> set[int]:
    return {
        torch_private.storage_identity(tensor)
        for tensor in objects.tensors(tensors)
        if not torch_private.is_wrapper(tensor)
    }
