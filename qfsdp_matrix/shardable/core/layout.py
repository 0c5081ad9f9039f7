"""The stored format: where each tensor of a layer lies in its one run of bytes.

docs/shardable.md describes it. Any change to the bytes or the fingerprint needs a new VERSION.
"""

import enum
import hashlib
import json
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .. import backends, objects, torch_private

VERSION = 1
HEADER_BYTES = ALIGNMENT = 64
# A signalling NaN of each float dtype. A cast to a wider dtype and back changes only such values.
_CANARIES = struct.pack("<HHIQ", 0x7F81, 0x7C01, 0x7F800001, 0x7FF0000000000001)
_CANARIES_START = HEADER_BYTES - len(_CANARIES)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPES = (torch.uint8, *FLOATS)
_IGNORED = backends.INCIDENTAL | torch_private.MARKS


class Form(NamedTuple):
    """All that it takes to make a tensor again, but for its bytes and its attributes."""

    cls: type[Tensor]
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    # Which region holds its bytes, and how far in. A wrapper subclass has none of its own.
    region: int | None = None
    offset: int = 0

    def within(self, region: Tensor) -> Tensor:
        """The tensor as a view of its region's bytes, with which it shares a count of writes."""
        whole_elements = (len(region) - self.offset) // self.dtype.itemsize * self.dtype.itemsize
        elements = region[self.offset : self.offset + whole_elements].view(self.dtype)
        data = elements.as_strided(self.shape, self.stride).detach()
        return data if self.cls is Tensor else torch_private.make_subclass(self.cls, data)

    def as_wrapper(self, device: torch.device) -> Tensor:
        return torch_private.make_wrapper(
            self.cls, self.shape, strides=self.stride, dtype=self.dtype, device=device
        )


@dataclass(frozen=True)
class Layout:
    regions: tuple[range, ...]
    size: int
    dtype: torch.dtype
    # For each dtype that could have held the bytes.
    fingerprints: dict[torch.dtype, bytes]

    @cached_property
    def name(self) -> str:
        """The parameter's. With the format in the key, no loader can take one for another."""
        return f"v{VERSION}_{self.fingerprints[self.dtype][:8].hex()}"

    @cached_property
    def header(self) -> bytes:
        return b"qfsdp shardable" + bytes([VERSION]) + self.fingerprints[self.dtype] + _CANARIES

    def header_tensor(self) -> Tensor:
        return torch.tensor(list(self.header), dtype=torch.uint8, device="cpu")

    def check(self, packed: Tensor, label: str) -> None:
        """Raise unless `packed`, which is whole, holds bytes of this layout."""
        if packed.dtype != self.dtype:
            raise NotImplementedError(self.cast_problem(packed.dtype).format(label))
        if (header := header_of(packed)) != self.header:
            raise NotImplementedError(self.header_problem(header).format(label))

    # In these messages, {} stands for the layer.

    def cast_problem(self, dtype: torch.dtype) -> str:
        return (
            f"Casting the bytes of {{}} from {self.dtype} to {dtype} is not supported: it destroys "
            "them. Cast the model before it is prepared."
        )

    def header_problem(self, header: bytes) -> str:
        only_nans_changed = header[:_CANARIES_START] == self.header[:_CANARIES_START]
        if only_nans_changed and self.dtype.itemsize == 2:
            return (
                "The sharded parameter of {} no longer holds its bytes: they are held as "
                f"{self.dtype}, and the NaN patterns among them were rewritten. FSDP2 does that on "
                "CUDA, and so does a cast. Holding them as 16-bit floats is not supported there. "
                "For FSDP2, leave out for_fsdp1=True."
            )
        return (
            "The sharded parameter of {} no longer holds its bytes. Casting, training or "
            "initializing it is not supported, and after to_empty it needs a checkpoint. Load "
            "one."
        )


def header_of(packed: Tensor) -> bytes:
    start = packed.detach().flatten()[: HEADER_BYTES // packed.itemsize]
    return bytes(start.view(torch.uint8).tolist())


class Extent(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    storage: int
    start: int
    stop: int


def storage(tensor: Tensor) -> UntypedStorage:
    with torch_private.unintercepted():
        return tensor.untyped_storage()


def extent(tensor: Tensor) -> Extent:
    with torch_private.unintercepted():
        start = int(tensor.storage_offset()) * tensor.itemsize
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        return Extent(
            torch_private.identity(storage(tensor)), start, start + span * tensor.itemsize
        )


def bytes_over(storage: UntypedStorage, start: int, size: int) -> Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, start, (size,), (1,))


def bytes_of(tensor: Tensor) -> Tensor:
    """`tensor`'s own memory, from its first element to its last."""
    _, start, stop = extent(tensor)
    return bytes_over(storage(tensor), start, stop - start)


def plain(tensor: Tensor) -> Tensor:
    """`tensor`'s own memory, without its class."""
    return form(tensor)._replace(cls=Tensor).within(bytes_of(tensor))


def data_tensors(value: Any) -> dict[objects.Path, Tensor]:
    """The tensors inside `value` that have bytes of their own."""
    return {
        path: item
        for path, item in objects.walk(value)
        if isinstance(item, Tensor) and not torch_private.is_wrapper(item)
    }


def describe(value: Any) -> Iterator[tuple[str, str]]:
    """What gives the bytes inside `value` their meaning: classes, shapes and settings."""
    for path, item in objects.walk(value):
        if item is None or isinstance(item, torch.device) or _IGNORED.intersection(path):
            continue
        if _names_a_device(path, item):
            text = repr("cpu")  # each rank has its own
        elif isinstance(item, Tensor):
            text = f"{type(item).__name__} {item.dtype} {list(item.shape)}"
        elif isinstance(item, np.ndarray | np.generic):
            text = hashlib.sha256(item.tobytes()).hexdigest()
        elif isinstance(item, enum.Enum):
            text = item.name
        elif isinstance(item, bool | int | float | str | bytes | torch.dtype):
            text = repr(item)
        elif isinstance(item, list | tuple):
            text = repr(list(item)) if isinstance(item, torch.Size) else "list"
        elif isinstance(item, torch.nn.Module):
            continue  # a reference back to the layer, which comes and goes as the weight is moved
        else:
            text = getattr(item, "__name__", type(item).__name__)
        yield objects.dotted(path), text


def _names_a_device(path: objects.Path, item: Any) -> bool:
    if isinstance(item, str) and re.fullmatch(r"(cpu|cuda|xpu|mps|npu|hpu|meta)(:\d+)?", item):
        return True
    return type(item) is int and path[-1] == "device"


def join(
    values: Any, settings: Any, dtype: torch.dtype, device: torch.device
) -> tuple[Layout, dict[int, Form], Tensor]:
    """Join the tensors inside `values`. Gives the layout, each one's form by id, and the bytes."""
    forms = {id(tensor): form(tensor) for tensor in objects.tensors(values)}
    found = data_tensors(values)
    regions, sources, end = [], [], HEADER_BYTES
    for index, aliases in enumerate(_overlapping(list(found.values()))):
        start = min(extent(tensor).start for tensor in aliases)
        start -= start % max(tensor.itemsize for tensor in aliases)
        size = max(extent(tensor).stop for tensor in aliases) - start
        for tensor in aliases:
            offset = extent(tensor).start - start
            forms[id(tensor)] = forms[id(tensor)]._replace(region=index, offset=offset)
        regions.append(range(end, end + size))
        sources.append(bytes_over(storage(aliases[0]), start, size))
        end += -(-size // ALIGNMENT) * ALIGNMENT

    places = []
    for path, tensor in found.items():
        place = forms[id(tensor)]
        # The stride of a dimension of one element is arbitrary.
        stride = [s if n > 1 else 0 for n, s in zip(place.shape, place.stride, strict=True)]
        places.append([objects.dotted(path), place.region, place.offset, stride])
    text = [list(describe(values)), list(describe(settings)), places]
    fingerprints = {
        each: hashlib.sha256(json.dumps([str(each), *text]).encode()).digest() for each in DTYPES
    }
    layout = Layout(tuple(regions), end, dtype, fingerprints)

    packed = torch.zeros(end, dtype=torch.uint8, device=device)
    packed[:HEADER_BYTES] = layout.header_tensor()
    for region, data in zip(regions, sources, strict=True):
        packed[region.start : region.stop].copy_(data)
    return layout, forms, packed


def form(tensor: Tensor) -> Form:
    with torch_private.unintercepted():
        return Form(type(tensor), tensor.dtype, tuple(tensor.shape), Tensor.stride(tensor))


def _overlapping(found: list[Tensor]) -> list[list[Tensor]]:
    """Groups of tensors that share bytes, in the order of `found`."""
    groups: list[list[int]] = []
    storage, stop = None, 0
    for reach, index in sorted((extent(tensor), index) for index, tensor in enumerate(found)):
        if reach.storage != storage or reach.start >= stop:
            groups.append([])
            storage, stop = reach.storage, reach.stop
        groups[-1].append(index)
        stop = max(stop, reach.stop)
    return [[found[index] for index in group] for group in sorted(groups, key=min)]
