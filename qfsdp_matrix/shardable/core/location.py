"""Where a layer's whole bytes are at this moment, if they are anywhere and are sound."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor

from .. import torch_private
from ..torch_private import PARAMETERS
from .layout import HEADER_BYTES, Layout, bytes_over, header_of

# In the messages, {} stands for the layer.
_SHARDED = (
    "Using a tensor of {} while its bytes are sharded is not supported. Call the FSDP module that "
    "holds this layer, or gather them with unshard() or summon_full_params. For float values, with "
    "any adapters merged in, use shardable.float_weights or shardable.save_pretrained(merge=True)."
)


class Place(NamedTuple):
    storage: UntypedStorage
    start: int


class Location:
    def __init__(self, carrier: nn.Module, layout: Layout) -> None:
        self._carrier, self.layout = carrier, layout
        self.is_sharded = False
        # Under FSDP1: the flat parameter that holds the bytes, and the element they begin at.
        self._flat: Tensor | None = None
        self._offset = 0
        # The tensor through which the user sees the shard.
        self._shard: Tensor | None = None
        # On the CPU: the last answer of `find`, its tensor and address, and a window on its header.
        self._last: tuple[Place, Tensor, int, Any] | None = None
        # Elsewhere: the memory whose header was last found sound, and the writes it had seen.
        self._verified: tuple[int, int, int] | None = None

    def packed(self) -> Tensor:
        """The parameter as FSDP has it now: whole, sharded, or a view of a flat parameter."""
        attributes, name = self._carrier.__dict__, self.layout.name
        packed: Tensor = attributes[name] if name in attributes else attributes[PARAMETERS][name]
        return packed

    def note(self, packed: Tensor) -> None:
        """The parameter has just been set to `packed`."""
        self._last = None
        if self._flat is None and (flat := torch_private.flat_parameter_of(packed)) is not None:
            self._flat, self._offset = flat, int(packed.storage_offset() - flat.storage_offset())
        if isinstance(packed, DTensor if self._flat is None else nn.Parameter):
            self._shard = packed
        self.is_sharded = self._flat is not None or self._shard is not None

    def invalidate(self) -> None:
        self._last = self._verified = None

    def find(self) -> Place | str:
        """The place of the whole bytes, or why there is none."""
        holder = self.packed() if self._flat is None else self._flat
        if last := self._last:
            place, tensor, address, header = last
            if holder is tensor and holder.data_ptr() == address:
                if header.raw == self.layout.header:
                    return place
                return self.layout.header_problem(header.raw)
            self._last = None
        return self._look_in(holder)

    def _look_in(self, holder: Tensor) -> Place | str:
        layout = self.layout
        if holder.dtype != layout.dtype:
            return layout.cast_problem(holder.dtype)
        if self._flat is not None:
            # The parameter's own size would not tell, as one rank's shard may hold all of it.
            is_whole = torch_private.is_gathered(holder)
        else:
            is_whole = not isinstance(holder, DTensor) and holder.nbytes == layout.size
        if not is_whole:
            return _SHARDED
        start = int(holder.storage_offset() + self._offset) * layout.dtype.itemsize
        place = Place(holder.untyped_storage(), start)
        if place.storage.nbytes() < start + layout.size:
            return _SHARDED
        if holder.is_meta:
            return place
        if holder.is_cpu:
            window = (ctypes.c_char * HEADER_BYTES).from_address(place.storage.data_ptr() + start)
            self._last, header = (place, holder, holder.data_ptr(), window), window.raw
        else:
            header = self._header_off_the_cpu(place, holder)
        return place if header == layout.header else layout.header_problem(header)

    def _header_off_the_cpu(self, place: Place, holder: Tensor) -> bytes:
        """Reading makes the host wait, so it is done only when the bytes may have changed."""
        written = (self._flat, self._shard) if self.is_sharded else (holder,)
        writes = sum(
            torch_private.write_count(t) for t in written if t is not None and not t.is_inference()
        )
        state = torch_private.identity(place.storage), place.start, writes
        if state == self._verified:
            return self.layout.header
        with torch.no_grad():
            header = header_of(bytes_over(*place, HEADER_BYTES))
        self._verified = state if header == self.layout.header else None
        return header

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None, "_verified": None}
