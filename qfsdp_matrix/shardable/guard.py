"""Catches a library that changes or keeps its weight during a call, which sharding would undo."""

from typing import Any, NoReturn

from torch import Tensor, nn

from . import objects, torch_private
from .find import Slot
from .torch_private import BUFFERS


class Guard:
    """Made just before the library's forward, with the objects that it is about to be given."""

    def __init__(
        self, label: str, parts: dict[str, nn.Module], slots: list[Slot], given: objects.Copy
    ) -> None:
        self._label, self._parts, self._slots, self._given = label, parts, slots, given
        self._tensors = [t for t in given.tensors if not torch_private.is_wrapper(t)]
        self._states = self._read_states()
        self._tables = [
            (path, table, dict(table))
            for path, part in parts.items()
            for table in (vars(part), vars(part)[BUFFERS])
        ]

    def check(self, call: Any) -> None:
        """`call` holds the arguments and the result, which a layer is free to remember."""
        for slot, value in zip(self._slots, self._given.value, strict=True):
            attributes = vars(self._parts[slot.part])
            if (attributes[slot.table] if slot.table else attributes).get(slot.name) is not value:
                self._refuse(f"replaces its {objects.dotted(slot[:2])}")
        if not self._given.is_intact() or self._read_states() != self._states:
            self._refuse("rewrites one of its frozen tensors")
        for path, table, before in self._tables:
            for name in [name for name, value in table.items() if before.get(name) is not value]:
                passed = set(map(id, torch_private.leaves(call)))
                new = [t for t in objects.tensors(table[name]) if id(t) not in passed]
                if any(map(self._is_of_the_weight, new)):
                    table[name] = before.get(name)  # or the next call would find nothing new
                    self._refuse(f"keeps its weight in {objects.dotted((path, name))}")

    def _read_states(self) -> list[tuple[int, int]]:
        with torch_private.unintercepted():
            return [(torch_private.write_count(t), t.data_ptr()) for t in self._tensors]

    def _is_of_the_weight(self, tensor: Tensor) -> bool:
        """A view of the gathered bytes, or what looks like a dequantized copy."""
        if torch_private.is_wrapper(tensor):
            return False  # its own tensors have their turn
        if torch_private.storage_identity(tensor) in map(
            torch_private.storage_identity, self._tensors
        ):
            return True
        sides = [getattr(self._parts[""], name, 0) for name in ("in_features", "out_features")]
        shapes = sorted(sides), sorted(max(self._given.tensors, key=Tensor.numel).shape)
        return tensor.ndim > 1 and not tensor.requires_grad and sorted(tensor.shape) in shapes

    def _refuse(self, deed: str) -> NoReturn:
        raise NotImplementedError(
            f"Sharding {self._label} is not supported: its forward {deed}, and FSDP gathers the "
            "original bytes for every call. Finish any repacking or calibration before prepare_ "
            "and turn off caching, or call prepare_ only on the other parts of the model."
        )
