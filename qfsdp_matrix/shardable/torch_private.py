"""Every private torch name that `shardable` uses.

Tested on torch 2.11 and 2.13. After a torch upgrade, look here first.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp.wrap import _Policy
from torch.nn.modules.module import _IncompatibleKeys as IncompatibleKeys
from torch.nn.utils import parametrize
from torch.utils import _pytree

# Inside it, a library's subclass cannot answer in place of the tensor.
unintercepted: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
map_only: Callable[..., Any] = _pytree.tree_map_only
writes_in_place: Callable[[Any], bool] = operator.attrgetter("_schema.is_mutable")
# These make a tensor with no data of its own, and one of a class whose constructor is not run.
make_wrapper, make_subclass = Tensor._make_wrapper_subclass, Tensor._make_subclass

# The entries of a module's __dict__ that hold what it has registered.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
SAVE_HOOKS = "_state_dict_hooks"
STATE_HOOKS = (
    "_state_dict_pre_hooks",
    SAVE_HOOKS,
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
COMPILED = "_orig_mod"
WRAPPED = (COMPILED, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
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
    """Whether either FSDP version has taken charge of `module`."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def extra_state(module: nn.Module) -> dict[str, Any]:
    """The entry that `get_extra_state` adds to a state dict, if any."""
    has_any = type(module).get_extra_state is not nn.Module.get_extra_state
    return {EXTRA_STATE: module.get_extra_state()} if has_any else {}


def take_state_hooks(module: nn.Module) -> dict[str, Any]:
    """Leave `module` with no hook on saving or loading, and return the tables that it had."""
    taken = {table: vars(module)[table] for table in STATE_HOOKS}
    vars(module).update({table: OrderedDict() for table in STATE_HOOKS})
    return taken


def init_optimizer_state_(optimizer: torch.optim.Optimizer) -> None:
    """By a step at a rate of zero, unless it has some."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    _init_optim_state(optimizer)


def uncache_parametrizations(module: Any) -> None:
    for name in module.parametrizations:
        parametrize._cache.pop((id(module), name), None)


def flat_parameter_of(tensor: Tensor) -> Tensor | None:
    """The flat parameter of FSDP1 that `tensor` is a view of, if it is one."""
    return tensor._base if isinstance(tensor._base, FlatParameter) else None


def names_in(name: str, parameter: Any) -> list[str]:
    """The names of the parameters that FSDP1 has flattened into this one, or else its own."""
    if not isinstance(parameter, FlatParameter):
        return [name]
    return [name.removesuffix("_flat_param") + inner for inner in parameter._fqns]


def fsdp1_units(policy: Any, model: nn.Module, ignored: set[nn.Module]) -> set[nn.Module]:
    """The modules that this `auto_wrap_policy` makes units of."""
    if isinstance(policy, _Policy):
        return set(policy._run_policy(model, ignored, {}))
    units: set[nn.Module] = set()

    def visit(module: nn.Module) -> int:
        """As FSDP1 does, which asks about what the units inside have left."""
        count = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=count):
            return 0
        wrapped = sum(visit(child) for child in module.children() if child not in ignored)
        if not policy(module=module, recurse=False, nonwrapped_numel=count - wrapped):
            return wrapped
        units.add(module)
        return count

    if policy is not None:
        visit(model)
    return units


def is_gathered(flat: Any) -> bool:
    return bool(flat.shape == flat._unpadded_unsharded_size)


def fsdp2_was_interrupted(module: Any) -> bool:
    """Whether a unit is in the middle of a pass, or has a gather that nobody has waited for."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(g._all_gather_result is not None or g._training_state.name != "IDLE" for g in groups)


def is_fsdp2_pass_running(root: Any) -> bool:
    in_backward = torch._C._current_graph_task_id() != -1
    return in_backward or root._get_fsdp_state()._training_state.name == "FORWARD"


def modules_of(fsdp2_state: Any) -> tuple[nn.Module, ...]:
    return tuple(fsdp2_state._modules)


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

    def init_all_gather_outputs(
        self, all_gather_input_numels: Any, all_gather_input_dtypes: Any, *args: Any, **kwargs: Any
    ) -> None:
        size = all_gather_input_numels[0] * all_gather_input_dtypes[0].itemsize
        numel = size // self.orig_dtype.itemsize
        super().init_all_gather_outputs([numel], [self.orig_dtype], *args, **kwargs)


def gather_as_bytes_(record: Any, holder: type[nn.Module]) -> None:
    """If this record of FSDP2's is for a parameter of a module of class `holder`."""
    if isinstance(record._module_info.module, holder):
        record.__class__ = _GatheredAsBytes
