"""Every private torch name that `shardable` uses.

Tested on torch 2.11 and 2.13. After a torch upgrade, look here first.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn.utils import parametrize
from torch.utils import _pytree

# Inside it, a library's subclass cannot answer in place of the tensor.
unintercepted: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
# These make a tensor with no data of its own, and one of a class whose constructor is not run.
make_wrapper, make_subclass = Tensor._make_wrapper_subclass, Tensor._make_subclass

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
PARAMETER_MARK = "_is_param"
MARKS = frozenset({PARAMETER_MARK, "_is_buffer", "persistent"})

SAVE, LOAD = "_save_to_state_dict", "_load_from_state_dict"
EXTRA_STATE = "_extra_state"
# Under these names torch.compile, FSDP1 and activation checkpointing hold what they wrap.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
save_plainly: Callable[..., None] = nn.Module._save_to_state_dict
load_plainly: Callable[..., None] = nn.Module._load_from_state_dict


def is_wrapper(tensor: Tensor) -> bool:
    """Whether all of `tensor`'s data lies in other tensors, which are its attributes."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    try:
        with unintercepted():
            return not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


def identity(storage: UntypedStorage) -> int:
    """Unlike an address, it outlasts a resize, and works on the meta device."""
    return int(storage._cdata)


def is_sharded(module: nn.Module) -> bool:
    """Whether either generation of FSDP has taken charge of `module`."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def take_state_hooks(module: nn.Module) -> dict[str, Any]:
    """Leave `module` with no hook on saving or loading, and return the tables that it had."""
    taken = {table: vars(module)[table] for table in STATE_HOOKS}
    vars(module).update({table: OrderedDict() for table in STATE_HOOKS})
    return taken


def uncache_parametrizations(module: Any) -> None:
    for name in module.parametrizations:
        parametrize._cache.pop((id(module), name), None)


def flat_parameter_of(tensor: Tensor) -> Tensor | None:
    """The flat parameter of FSDP1 that `tensor` is a view of, if it is one."""
    return tensor._base if isinstance(tensor._base, FlatParameter) else None


def is_gathered(flat: Any) -> bool:
    return bool(flat.shape == flat._unpadded_unsharded_size)


def fsdp2_was_interrupted(module: Any) -> bool:
    """Whether a unit is in the middle of a pass, or has a gather that nobody has waited for."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(g._all_gather_result is not None or g._training_state.name != "IDLE" for g in groups)


def is_fsdp2_root(module: Any) -> bool:
    return bool(module._get_fsdp_state()._is_root)


class _GatheredAsBytes(FSDPParam):
    """FSDP2's record of a float parameter that it must neither cast nor copy as floats."""

    def init_dtype_attrs(self, mp_policy: Any) -> None:
        super().init_dtype_attrs(mp_policy)
        self.param_dtype = None

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        inputs = super().all_gather_inputs
        if getattr(self.mesh_info, "shard_mesh_size", 1) == 1:  # then it is a plain copy
            return inputs
        return [tensor.view(torch.uint8) for tensor in inputs]

    def init_all_gather_outputs(self, numels: Any, dtypes: Any, *args: Any, **kwargs: Any) -> None:
        numel = numels[0] * dtypes[0].itemsize // self.orig_dtype.itemsize
        super().init_all_gather_outputs([numel], [self.orig_dtype], *args, **kwargs)


def have_fsdp2_gather_bytes(holder: type[nn.Module]) -> None:
    """For the parameters of every module of class `holder` that is sharded from now on."""
    initialize = FSDPParam.__init__

    def as_bytes(record: Any, *args: Any, **kwargs: Any) -> None:
        initialize(record, *args, **kwargs)
        if isinstance(record._module_info.module, holder):
            record.__class__ = _GatheredAsBytes

    FSDPParam.__init__ = as_bytes  # type: ignore[method-assign,assignment]
