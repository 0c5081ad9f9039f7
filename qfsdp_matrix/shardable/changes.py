"""Changes to a prepared layer's weights, as by merging an adapter or by OLoRA.

Before sharding, the layer is packed again with them. Afterwards they are refused.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from . import disk, find, libraries, objects, views
from .attributes import DELETED
from .packing import pack

if TYPE_CHECKING:
    from .layer import Layer


class Changes:
    def __init__(self, layer: "Layer", is_tied: bool) -> None:
        self._layer, self._is_tied = layer, is_tied

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def assign(self, index: int, value: Any) -> None:
        layer, weights = self._layer, self._layer.weights
        values = weights.current()
        if views.is_alias(value, values[index]):
            return
        if weights.calls:
            raise layer.guard.refusal(f"replaces its {self._name(index)}")
        if any(isinstance(tensor, DTensor) for tensor in objects.tensors(value)):
            raise layer.no_tensor_parallel()
        if weights.location.is_sharded:
            weights.forget()  # peft's merge has changed the old weight's attributes by now
            weights.refresh()
            raise self._too_late(index)
        if weights.views is None:
            raise NotImplementedError(weights.problem())
        values[index] = value
        # At once where that is possible, or a whole model's new weights would pile up in memory.
        # peft's merge assigns the scales first, while the old weight is marked as not quantized.
        if all(each is not DELETED and libraries.is_finished(each) for each in values):
            self._pack_again(values)

    def keep(self) -> None:
        """Put into the bytes whatever was done to the library's objects."""
        weights = self._layer.weights
        if is_dynamo_compiling() or weights.calls:
            return
        registered = self.registered()
        if weights.location.is_sharded:
            if registered:
                raise self._too_late(min(registered))
            return
        if (real := weights.refresh()) is not None:
            libraries.drop_scratch_(self._layer.module)
            if registered or not real.is_untouched():
                self._pack_again([registered.get(i, old) for i, old in enumerate(real.values)])

    def registered(self) -> dict[int, Any]:
        """What was put straight into a module's table of parameters or buffers, by index."""
        found = {}
        for index, (part, name, table) in enumerate(self._layer.slots):
            if table and (value := self._layer.parts[part].__dict__[table].get(name)) is not None:
                found[index] = value
        return found

    def _pack_again(self, values: list[Any]) -> None:
        """Into new memory, so that a weight that someone has kept still has its old values."""
        layer = self._layer
        for index, value in enumerate(values):
            if value is DELETED:
                raise NotImplementedError(
                    f"Deleting {self._name(index)} of {layer.label} is not supported once it is "
                    "prepared for sharding. Assign a new one."
                )
        layer.distrust()
        old = layer.packed()
        with layer.ways.restored(values, {}):
            found = find.Found(layer.label, layer.parts, only=layer.slots)
            find.check(found, frozen=values)
            libraries.settle_(layer.parts.values())
            layout, forms, packed = pack([found], layer.layout.dtype, disk.folder_of(old))
            values = layer.ways.values()
        if not self._is_tied and old.device == packed.device:
            old.data, packed = packed, old  # an optimizer may hold the parameter
        self._is_tied = False
        delattr(layer.carrier, layer.layout.name)
        layer.hold(layout, packed, values, forms)

    def _name(self, index: int) -> str:
        return objects.dotted(self._layer.slots[index][:2])

    def _too_late(self, index: int) -> NotImplementedError:
        return NotImplementedError(
            f"Replacing {self._name(index)} of {self._layer.label} is not supported once it is "
            "sharded. To merge adapters, use shardable.save_pretrained(merge=True) or "
            "shardable.float_weights. To load new weights, use shardable.load_full_state_dict_."
        )
