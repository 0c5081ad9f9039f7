"""Every private torch and FSDP name that the native tensor uses.

Tested on torch 2.11, 2.13 and 2.16. After a torch upgrade, look here first.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor import DTensor
from torch.utils import _pytree

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
int8_matmul = torch._weight_int8pack_mm
FAST_CPU_BFLOAT16 = torch.backends.mkldnn.is_available() and (
    torch.ops.mkldnn._is_mkldnn_bf16_supported()
)
map_only: Callable[..., Any] = _pytree.tree_map_only
# Makes a tensor with a shape, dtype and device, and no data of its own.
make_wrapper = Tensor._make_wrapper_subclass
# Gives the process group behind the handle that a collective op receives.
unbox_group = dist.ProcessGroup.unbox

TO_COPY = torch.ops.aten._to_copy
PIN_MEMORY = torch.ops.aten._pin_memory
UNSAFE_VIEW = torch.ops.aten._unsafe_view
RESHAPE_ALIAS = torch.ops.aten._reshape_alias
BROADCAST = torch.ops.c10d.broadcast_
SCATTER = torch.ops.c10d.scatter_
ALL_GATHER = torch.ops._c10d_functional.all_gather_into_tensor
WAIT = torch.ops._c10d_functional.wait_tensor
DEFER_WAIT = torch.ops._c10d_functional._wrap_tensor_autograd


def set_data(tensor: Tensor, new: Tensor) -> None:
    """`tensor.data = new`, past a subclass's own setter."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, new)


def returns_its_first_argument(op: Any) -> bool:
    """Whether `op` is an in-place op with a result, as `add_` is and `_foreach_add_` is not."""
    schema = op._schema
    first = schema.arguments[0].alias_info
    return first is not None and first.is_write and len(schema.returns) == 1


def is_optimizer_kernel(op: Any) -> bool:
    """Whether `op` is one of the many-tensor ops behind `foreach=True` and `fused=True`."""
    families = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
    return bool(op._schema.name.removeprefix("aten::").startswith(families))


def finished_work() -> Any:
    """The handle that a collective op returns, for one that is already complete."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result([])
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, itself and not a view of it; any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def with_local_tensor(tensor: Tensor, local: Tensor) -> Tensor:
    """`local`, distributed as `tensor` is."""
    if isinstance(tensor, DTensor):
        return DTensor(local, tensor._spec, requires_grad=False)
    return local


def is_assigning(load_metadata: dict[str, Any]) -> bool:
    """Whether the running `load_state_dict` was called with `assign=True`."""
    return bool(load_metadata.get("assign_to_params_buffers"))


class _AcceptedSize(tuple[int, ...]):
    def __ne__(self, other: object) -> bool:
        return False


class _AnyShapeInput(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION

    def size(self) -> _AcceptedSize:  # type: ignore[override]
        return _AcceptedSize(self.shape)


def exempt_from_shape_check(all_gather_input: Tensor) -> Any:
    """Let FSDP2 gather a tensor that is the same size on all ranks but not the weight's shape.

    On uneven shards, FSDP2 checks that the inputs were padded by comparing each one's `size()`
    with the padded shard's. Row scales never match, though the gather itself needs only that the
    ranks agree. torch 2.16 has a record for such inputs. Before it, the choice is between a
    `size()` that passes the comparison and one more blocking collective for every weight.
    """
    if hasattr(_fsdp_param, "AllGatherInput"):
        return _fsdp_param.AllGatherInput(all_gather_input, dim=0)
    return all_gather_input.as_subclass(_AnyShapeInput)


def is_under_fsdp1(model: nn.Module) -> bool:
    """Whether FSDP1 has flattened any parameter of `model`, from inside or from above."""
    return (
        any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
        or any(getattr(param, "_fsdp_flattened", False) for param in model.parameters())
        # With use_orig_params=False, the modules are left with no parameter to carry the mark.
        or any(
            isinstance(module, nn.Linear)
            and _is_managed(module)
            and isinstance(vars(module).get("weight"), Tensor)
            for module in model.modules()
        )
    )


def _is_managed(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def is_inside_fsdp2_unit(model: nn.Module) -> bool:
    """Whether `model` belongs to an FSDP2 unit above it, whose state cannot be reached from it."""
    return _is_managed(model) and not isinstance(model, FSDPModule)


def _param_groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            if hasattr(state, "_fsdp_param_groups"):
                yield from state._fsdp_param_groups
            elif state._fsdp_param_group is not None:  # torch 2.11
                yield state._fsdp_param_group


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters back on the modules: a forward leaves the root's gathered."""
    for group in _param_groups(model):
        group.wait_for_unshard()  # a prefetch in flight would deliver the old weights later
        group._to_sharded()


class ShardedParameters:
    """FSDP2's records of the parameters of `model`, which outlive a change to the module."""

    def __init__(self, model: nn.Module) -> None:
        self._records = {
            (record._module_info.module, record._module_info.param_name): record
            for group in _param_groups(model)
            for record in group.fsdp_params
        }

    def shard_dim(self, module: nn.Module, name: str) -> int | None:
        """The dimension that FSDP2 splits, or None if it keeps no record under this name."""
        record = self._records.get((module, name))
        return None if record is None else int(record.fsdp_placement.dim)

    def adopt(self, module: nn.Module, name: str) -> None:
        """Make FSDP2 use the parameter now on `module`, and drop all it held of the old one."""
        record = self._records.get((module, name))
        if record is None:
            return
        record.sharded_param = getattr(module, name)
        record._setattr_on_modules(record.sharded_param)
        # reset_sharded_param would compare the old plain shard's address with the new tensor's,
        # which has none, and on the meta device it would keep the old shard.
        record._sharded_param_data = local_tensor(record.sharded_param).view(-1)
        with torch.no_grad():
            record.reset_sharded_param()
        record._init_extensions()
        # The first forward built these for a float weight, and FSDP2 never builds them again.
        record.all_gather_outputs = []
        if "unsharded_accumulated_grad" in vars(record):  # a property in torch 2.16
            record.unsharded_accumulated_grad = None
        vars(record).pop("_unsharded_param", None)
