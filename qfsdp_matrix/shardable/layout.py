"""The stored format: where each tensor of a layer lies in its one run of bytes.

docs/shardable.md describes it. Any change to the bytes or the fingerprint needs a new VERSION.
"""

import enum
import hashlib
import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from . import libraries, objects, torch_private

VERSION = 1
HEADER_BYTES = ALIGNMENT = 64
# A signalling NaN of each float dtype. A cast to a wider dtype and back changes only such values.
_CANARIES = struct.pack("<HHIQ", 0x7F81, 0x7C01, 0x7F800001, 0x7FF0000000000001)
_IGNORED = libraries.INCIDENTAL | torch_private.MARKS


class Form(NamedTuple):
    """All that it takes to make a tensor again, but for its bytes and its attributes."""

    cls: type[Tensor]
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    # Which region holds its bytes, and how far in. A wrapper subclass has none of its own.
    region: int | None = None
    offset: int = 0

    def over(self, storage: UntypedStorage, start: int) -> Tensor:
        """The tensor, given the byte of `storage` at which its region starts."""
        data = torch.empty(0, dtype=self.dtype, device=storage.device)
        data.set_(storage, (start + self.offset) // self.dtype.itemsize, self.shape, self.stride)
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
    fingerprint: bytes

    @property
    def name(self) -> str:
        """The parameter's. With the format in the key, no loader can take one for another."""
        return f"v{VERSION}_{self.fingerprint[:8].hex()}"

    @cached_property
    def header(self) -> list[int]:
        return list(b"qfsdp shardable" + bytes([VERSION]) + self.fingerprint + _CANARIES)

    def heads(self, packed: Tensor) -> bool:
        """Whether `packed` starts with this layout's header."""
        start = packed.detach()[: HEADER_BYTES // packed.itemsize]
        return bool(start.view(torch.uint8).tolist() == self.header)


class Extent(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    storage: int
    start: int
    stop: int


def extent(tensor: Tensor) -> Extent:
    with torch_private.unintercepted():
        start = int(tensor.storage_offset()) * tensor.itemsize
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        return Extent(torch_private.storage_identity(tensor), start, start + span * tensor.itemsize)


def plain(tensor: Tensor) -> Tensor:
    """`tensor`'s own memory, without its class."""
    with torch_private.unintercepted():
        bare = _form(tensor)._replace(cls=Tensor)
        return bare.over(tensor.untyped_storage(), extent(tensor).start)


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
        if isinstance(item, Tensor):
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


def pack(
    values: Any, settings: Any, dtype: torch.dtype, device: torch.device
) -> tuple[Layout, dict[int, Form], Tensor]:
    """Join the tensors inside `values`. Gives the layout, each one's form by id, and the bytes."""
    forms = {id(tensor): _form(tensor) for tensor in objects.tensors(values)}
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
        source = Form(Tensor, torch.uint8, (size,), (1,))
        sources.append(source.over(plain(aliases[0]).untyped_storage(), start))
        end += -(-size // ALIGNMENT) * ALIGNMENT

    places = []
    for path, tensor in found.items():
        form = forms[id(tensor)]
        # The stride of a dimension of one element is arbitrary.
        stride = [s if n > 1 else 0 for n, s in zip(form.shape, form.stride, strict=True)]
        places.append([objects.dotted(path), form.region, form.offset, stride])
    text = json.dumps([str(dtype), list(describe(values)), list(describe(settings)), places])
    layout = Layout(tuple(regions), end, dtype, hashlib.sha256(text.encode()).digest())

    packed = torch.zeros(end, dtype=torch.uint8, device=device)
    packed[:HEADER_BYTES] = torch.tensor(layout.header, dtype=torch.uint8, device=device)
    for region, data in zip(regions, sources, strict=True):
        packed[region.start : region.stop].copy_(data)
    return layout, forms, packed.view(dtype)


def _form(tensor: Tensor) -> Form:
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
