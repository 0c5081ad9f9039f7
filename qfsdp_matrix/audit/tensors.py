"""Looks into tensors and what holds them, at a cost that does not grow with their size."""

import ctypes
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_private

_BLOCK_BYTES = 4096
_CHUNK_ELEMENTS = 1 << 22
_DEEPEST = 5
_CODE_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32)
_CLOSED = (nn.Module, type, str, int, float, types.ModuleType, types.FunctionType, types.MethodType)


def inside(value: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors with memory of their own that `value` is or holds, by their paths."""
    if value is None or isinstance(value, _CLOSED) or depth > _DEEPEST or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor) and not torch_private.is_wrapper(value):
        yield path, value
    if isinstance(value, dict):
        items: Any = list(value.items())
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif isinstance(value, Tensor) or not type(value).__module__.startswith("torch."):
        slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
        items = [*getattr(value, "__dict__", {}).items(), *((n, getattr(value, n)) for n in slots)]
    else:
        return  # FSDP's own state, a process group and the like
    for key, item in items:
        yield from inside(item, f"{path}.{key}", seen, depth + 1)


def leaves(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in inside(value, "", set())]


def memory(tensor: Tensor) -> Tensor:
    """Its bytes as they lie, from the first element to the last. Empty if they have been freed."""
    with torch_private.unintercepted():
        storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize
        empty = torch.empty(0, dtype=torch.uint8, device="cpu" if tensor.is_meta else tensor.device)
        if tensor.is_meta or not tensor.numel() or storage.nbytes() < start + size:
            return empty
        return empty.set_(storage, start, (size,), (1,))


def _sample(data: Tensor, blocks: int) -> Tensor:
    """All of `data`, or if that is more, so many blocks of it at even distances."""
    if len(data) > blocks * _BLOCK_BYTES:
        data = data.as_strided((blocks, _BLOCK_BYTES), (len(data) // blocks // 8 * 8, 1))
    return data.to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)


def digest(value: Any, blocks: int = 256) -> str:
    total = hashlib.sha256()
    for tensor in leaves(value):
        sample = _sample(memory(tensor), blocks)
        total.update(ctypes.string_at(sample.data_ptr(), len(sample)) if len(sample) else b"")
    return total.hexdigest()[:12]


def is_zero(tensor: Tensor) -> bool:
    return not any(_sample(memory(leaf), 16).any() for leaf in leaves(torch_private.local(tensor)))


def has_codes_dtype(tensor: Tensor) -> bool:
    return tensor.dtype in _CODE_DTYPES or (tensor.is_floating_point() and tensor.itemsize == 1)


def is_packed_in_floats(tensor: Tensor) -> bool:
    """Read as floats, packed codes are full of numbers that are far too large for a weight."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or torch_private.is_wrapper(tensor):
        return False
    sample = _sample(memory(tensor), 1)
    values = sample.view(tensor.dtype).float() if len(sample) >= 32 * tensor.itemsize else None
    if values is None or len(values.unique()) < 8:  # too few to tell, or a mask
        return False
    return bool((values.abs() < 1e4).float().mean() < 0.95)


def same_bytes(first: Tensor, second: Tensor) -> bool:
    chunks = zip(*(memory(t).split(_CHUNK_ELEMENTS) for t in (first, second)), strict=True)
    return all(torch.equal(ours.to(theirs.device), theirs) for ours, theirs in chunks)


def is_finite(value: Any) -> bool:
    """By a sample, since a NaN soon spreads over all of a trained tensor."""
    floats = [leaf for leaf in leaves(value) if leaf.is_floating_point() and leaf.itemsize > 1]
    samples = [(_sample(memory(leaf), 4), leaf.dtype) for leaf in floats]
    return all(sample.view(dtype).isfinite().all() for sample, dtype in samples if len(sample))
