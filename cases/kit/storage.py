"""Counts the tensor memory that is really alive, and the bytes that a model gathers."""

import gc
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn

from . import tensors, torch_private
from .subjects import free_root
from .torch_private import TorchDispatchMode, tree_leaves

Storages = Mapping[int, UntypedStorage]


def own_bytes(tensor: Tensor) -> int:
    return sum(leaf.nbytes for leaf in tensors.leaves(tensor).values())


def release_gathered(model: nn.Module) -> None:
    """Free the root unit, which either FSDP keeps gathered after a forward with no backward."""
    free_root(model)
    for buffer in torch_private.fsdp1_gather_buffers(model):
        buffer.untyped_storage().resize_(0)


def alive() -> Storages:
    """The storage of every tensor in this process, wherever it is kept, by its address.

    Holding the result keeps them alive, so no later tensor can be given one of their addresses.
    """
    gc.collect()
    storages = (_storage(o) for o in gc.get_objects() if _holds_memory(type(o)))  # type: ignore[arg-type]
    return {storage.data_ptr(): storage for storage in storages if storage is not None}


def held_bytes(model: nn.Module, before: Storages) -> int:
    """All that has come alive since `before`, with the model at rest."""
    release_gathered(model)

    def count() -> int:
        return sum(s.nbytes() for address, s in alive().items() if address not in before)

    if not dist.is_initialized():
        return count()
    # A collective's thread lets go of its tensors a moment after the caller has its result.
    counts: list[int] = []
    while len(counts) < 2 or counts[-1] < counts[-2]:
        time.sleep(0.02)
        counts.append(count())
    return min(counts)


@cache
def _holds_memory(kind: type) -> bool:
    return issubclass(kind, Tensor | UntypedStorage)


def _storage(item: Tensor | UntypedStorage) -> UntypedStorage | None:
    try:
        with torch_private.no_torch_function():
            storage = item if isinstance(item, UntypedStorage) else item.untyped_storage()
        return storage if storage.device.type != "meta" and storage.data_ptr() else None
    except (RuntimeError, NotImplementedError):  # a wrapper, whose inner tensors are counted
        return None


class GatherCounter(TorchDispatchMode):
    """Adds up the outputs of the all-gathers that run inside it."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the subclass goes first, and this mode sees what it calls
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace and "allgather" in func.name().replace("_", ""):
            outputs = args[0] if func.namespace == "c10d" else result
            self.bytes += sum(output.nbytes for output in tree_leaves(outputs))
        return result
