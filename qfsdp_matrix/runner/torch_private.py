"""Every private torch name that the runner uses. Tested on torch 2.11, 2.13, 2.15 and 2.16."""

from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._pytree import tree_leaves

FSDP_CLASSES = (FSDPParam, FSDPParamGroup)


def forget_process_group() -> None:
    """Drop the caches that would hand the next group this one's meshes and graphs."""
    _clear_sharding_prop_cache()
    if torch._dynamo.utils.counters:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


def active_modes() -> tuple[int, int]:
    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()


def lone_gloo_group() -> Any:
    """A one-rank group on loopback that touches none of torch.distributed's global state."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(dist.HashStore(), 0, 1, options)
