"""Every private torch name that `shardable` uses.

Tested on torch 2.13. After a torch upgrade, look here first.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

T = TypeVar("T", bound=Tensor)

# Inside it, a library's subclass cannot answer in place of the tensor.
unintercepted: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves

# The entries of a module's __dict__ that hold what it has registered.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Marks that torch leaves on tensors and modules, which say nothing of a format.
MARKS = frozenset({"_is_param", "_is_buffer", "persistent"})

SAVE, LOAD = "_save_to_state_dict", "_load_from_state_dict"
EXTRA_STATE = "_extra_state"
COMPILED_PREFIX = "_orig_mod."
save_plainly: Callable[..., None] = nn.Module._save_to_state_dict
load_plainly: Callable[..., None] = nn.Module._load_from_state_dict


def make_wrapper(cls: type[T], shape: Sequence[int], **properties: Any) -> T:
    """A tensor with a shape, dtype and device, and no data of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, **properties)


def make_subclass(cls: type[T], data: Tensor) -> T:
    """`data` as a frozen `cls`, without running that class's constructor."""
    return Tensor._make_subclass(cls, data, False)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether all of `tensor`'s data lies in other tensors, which are its attributes."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    try:
        with unintercepted():
            return not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


def storage_identity(tensor: Tensor) -> int:
    """Equal for tensors that share memory. Unlike an address, it works on the meta device."""
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def is_sharded(module: nn.Module) -> bool:
    """Whether either generation of FSDP has taken charge of `module`."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def take_state_hooks(module: nn.Module) -> dict[str, Any]:
    """Leave `module` with no hook on saving or loading, and return the tables that it had."""
    taken = {table: vars(module)[table] for table in STATE_HOOKS}
    vars(module).update({table: OrderedDict() for table in STATE_HOOKS})
    return taken


def next_autograd_number() -> int:
    return int(torch.autograd._get_sequence_nr())


def python_nodes(outputs: Iterable[Tensor], since: int) -> Iterator[Any]:
    """The nodes behind `outputs` whose backward is Python, from autograd's number `since` on."""
    until, seen = next_autograd_number(), set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is None or node in seen or not since <= node._sequence_nr() < until:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            yield node
        pending += (following for following, _ in node.next_functions)


def around_backward(node: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run a Python node's backward inside `context()`. Hooks could not clean up after an error."""
    earlier, reference = vars(node).get("apply"), weakref.ref(node)  # a cycle would keep the graph

    def apply(*gradients: Any) -> Any:
        alive: Any = reference()
        with context():
            return earlier(*gradients) if earlier else type(alive).apply(alive, *gradients)

    node.apply = apply
