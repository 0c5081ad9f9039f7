"""Counts the bytes that a model really holds, and the bytes that it gathers."""

import types
from collections import deque
from typing import Any

from torch import Tensor, nn

from . import tensors, torch_private
from .subjects import free_root

_OPAQUE = (type, types.ModuleType, str, bytes, int, float)


def own_bytes(tensor: Tensor) -> int:
    return sum(leaf.nbytes for leaf in tensors.leaves(tensor).values())


def release_gathered(model: nn.Module) -> None:
    """Free the root unit, which either FSDP keeps gathered after a forward with no backward."""
    free_root(model)
    for buffer in torch_private.fsdp1_gather_buffers(model):
        buffer.untyped_storage().resize_(0)


def held_bytes(model: nn.Module) -> int:
    """Every storage that can be reached from the model at rest, each counted once.

    Parameters are not enough: scales hide in attributes, and float shards in FSDP's own state.
    """
    free_root(model)
    sizes: dict[int, int] = {}
    seen: dict[int, Any] = {}
    pending: list[Any] = [model]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, _OPAQUE):
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor) and not tensors.is_wrapper(item) and not item.is_meta:
            if address := _address(item):
                sizes[address] = item.untyped_storage().nbytes()
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += item
        elif isinstance(item, types.MethodType):
            pending.append(item.__self__)
        pending += getattr(item, "__dict__", {}).values()
    for buffer in torch_private.fsdp1_gather_buffers(model):
        sizes.pop(_address(buffer), None)
    return sum(sizes.values())


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a wrapper subclass that does not declare itself has no storage
        return 0


class GatherCounter(torch_private.TorchDispatchMode):
    """Adds up the outputs of the all-gathers that run inside it."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the subclass goes first, and this mode sees what it calls
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace and "allgather" in func.name().replace("_", ""):
            outputs = args[0] if func.namespace == "c10d" else result
            self.bytes += sum(output.nbytes for output in torch_private.tree_leaves(outputs))
        return result
