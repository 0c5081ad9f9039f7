"""Every private torch name that the harness uses. Tested on torch 2.11, 2.13, 2.15 and 2.16.

The native tensor keeps its own, so that it imports without the harness.
"""

from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "checkpoint_wrapper", "tree_leaves", "tree_map_only"]

FSDP_CLASSES = (FSDPParam, FSDPParamGroup)
disabled_torch_function: Any = torch._C._disabled_torch_function_impl


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a collective, without the wrapper that stands for it while it is under way."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def clean_name(name: str) -> str:
    """A parameter's name without the wrappers that FSDP1 and recomputation put in it."""
    return name.replace("_fsdp_wrapped_module.", "").replace("_checkpoint_wrapped_module.", "")


def forget_process_group() -> None:
    """Drop the caches that would hand the next group this one's meshes and graphs."""
    _clear_sharding_prop_cache()
    if torch._dynamo.utils.counters:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


def never_fall_back_to_eager() -> None:
    """Past its limit of recompilations Dynamo runs eagerly, which would pass unseen."""
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.accumulated_recompile_limit = 4096


def active_modes() -> tuple[int, int]:
    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()


def lone_gloo_group() -> Any:
    """A one-rank group on loopback that touches none of torch.distributed's global state."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(dist.HashStore(), 0, 1, options)


def fsdp1_gather_buffers(model: nn.Module) -> list[torch.Tensor]:
    """The unsharded buffers, of which FSDP1 keeps the root's after a forward."""
    flats = [getattr(vars(module).get("_handle"), "flat_param", None) for module in model.modules()]
    return [flat._full_param_padded for flat in flats if hasattr(flat, "_full_param_padded")]  # type: ignore[union-attr]


def wrapper_like(cls: type[torch.Tensor], inner: torch.Tensor) -> Any:
    """An instance of a tensor subclass with no storage of its own."""
    return torch.Tensor._make_wrapper_subclass(
        cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
    )
