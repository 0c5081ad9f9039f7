"""Every private torch name that the audit uses. Tested on torch 2.11 and 2.13."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import optimizer
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

unwatched: Callable[[], Any] = _disable_current_modes
unintercepted: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Shard(NamedTuple):
    """This rank's part of a parameter that FSDP has taken charge of."""

    parameter: Tensor
    local: Tensor
    ways: int
    """Into how many parts the parameter is split."""
    gathered_dtype: torch.dtype
    ndim: int
    numel: int
    """Of the whole parameter."""


def storage_id(tensor: Tensor) -> int:
    with unintercepted():
        return int(tensor.untyped_storage()._cdata)


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor whose data lies in other tensors, which are its attributes."""
    plain = Tensor.__torch_dispatch__
    return getattr(type(value), "__torch_dispatch__", plain) is not plain


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_managed(module: nn.Module) -> bool:
    """Whether either FSDP version has taken charge of `module`."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def call_hooks(module: nn.Module) -> list[Any]:
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return [vars(part)[name] for part in module.modules() for name in names]


def as_class(data: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    """Without running its constructor."""
    return Tensor._make_subclass(kind, data, requires_grad)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    wrapped = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    decorated = hasattr(type(module).forward, "_torchdynamo_orig_callable")
    in_place = vars(module).get("_compiled_call_impl") is not None
    return wrapped or decorated or in_place or "_orig_mod" in module._modules


def never_compile(function: Any) -> None:
    """As `torch.compiler.disable` does, but with no graph break and no import of the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


def is_last_step_hook(handle: Any) -> bool:
    """torch goes through these hooks without copying them, so only the last can remove itself."""
    return bool(next(reversed(optimizer._global_optimizer_post_hooks), None) == handle.id)


def _is_a(module: object, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), name, ()))


def is_fsdp1(module: object) -> bool:
    return _is_a(module, "FullyShardedDataParallel")


def is_fsdp2(module: object) -> bool:
    return _is_a(module, "FSDPModule")


def _fsdp2_parameters(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [parameter for group in groups for parameter in group.fsdp_params]


def ways(tensor: Any) -> int:
    """Into how many parts a DTensor is split."""
    count = 1
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        count *= 1 if placement.is_replicate() else tensor.device_mesh.size(axis)
    return count


def shards(unit: Any) -> Iterator[tuple[list[tuple[nn.Module, str]], Shard]]:
    """Each parameter of a unit of either generation, with the places that hold it."""
    if is_fsdp2(unit):
        for each in _fsdp2_parameters(unit):
            info, parameter = each._module_info, each.sharded_param
            places = [(info.module, info.param_name)]
            places += zip(info.shared_modules, info.shared_param_names, strict=True)
            cast = each.mp_policy.param_dtype if parameter.is_floating_point() else None
            # The first forward sets it.
            dtype = getattr(each, "param_dtype", cast) or parameter.dtype
            yield places, shard_of(parameter, dtype)
    elif is_fsdp1(unit) and (handle := unit._handle) is not None:
        flat = handle.flat_param
        count = handle.world_size if handle.uses_sharded_strategy else 1
        for index, (name, module, _) in enumerate(flat._param_infos):
            places = [(module, name)]
            places += [(s[1], s[0]) for s in flat._shared_param_infos if s[3:5] == (name, module)]
            part = flat._shard_param_infos[index]
            start, size = part.offset_in_shard or 0, part.numel_in_shard or 0
            data = getattr(flat, "_local_shard", flat.detach())[start : start + size]
            parameter = flat._params[index] if flat._params else flat
            dtype, shape = handle._fwd_bwd_param_dtype, flat._shapes[index]
            yield places, Shard(parameter, data, count, dtype, len(shape), shape.numel())


def shard_of(dtensor: Tensor, gathered_dtype: torch.dtype) -> Shard:
    sizes = dtensor.ndim, dtensor.numel()
    return Shard(dtensor, local(dtensor), ways(dtensor), gathered_dtype, *sizes)


def fsdp_buffers(unit: Any) -> list[Tensor]:
    """The memory that FSDP keeps shards in, and gathers them into."""
    if is_fsdp2(unit):
        own = _fsdp2_parameters(unit)
        return [t for p in own for t in (*p.all_gather_outputs, *p._unsharded_inner_tensors)]
    if is_fsdp1(unit) and unit._handle is not None:
        flat = unit._handle.flat_param
        return [flat, *(value for value in vars(flat).values() if isinstance(value, Tensor))]
    return []


def is_gathered(unit: Any) -> bool:
    return is_fsdp2(unit) and any(
        p.sharded_state.name != "SHARDED" for p in _fsdp2_parameters(unit)
    )


def gathered_parts(unit: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """While an FSDP2 unit is gathered: each parameter, and where this rank's shard came to lie."""
    for each in _fsdp2_parameters(unit):
        if each.sharded_state.name == "UNSHARDED" and each.fsdp_placement.dim == 0:
            rank = getattr(each.mesh_info, "shard_mesh_rank", 0)
            start = rank * each.padded_sharded_param_size[0]
            whole, rows = local(each._unsharded_param), each.sharded_size[0]
            if not is_wrapper(whole):
                yield each.sharded_param, whole.detach()[start : start + rows]


def first_peer(unit: Any) -> int | None:
    """The lowest of the ranks that have the same part of the model as this one, with other data."""
    if is_fsdp2(unit):
        return next((int(p.mesh_info.mesh.mesh.min()) for p in _fsdp2_parameters(unit)), None)
    if not (is_fsdp1(unit) or isinstance(unit, nn.parallel.DistributedDataParallel)):
        return None
    first = min(dist.get_process_group_ranks(unit.process_group))
    if (replicas := vars(unit).get("_inter_node_pg")) is not None:
        first += min(dist.get_process_group_ranks(replicas)) - dist.get_rank()
    return first
