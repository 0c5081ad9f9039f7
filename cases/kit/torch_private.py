"""Every private torch name that the kit uses. Tested on torch 2.11, 2.13, 2.15 and 2.16."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

disabled_torch_function: Any = torch._C._disabled_torch_function_impl
no_torch_function: Any = torch._C.DisableTorchFunction


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a collective, without the wrapper that stands for it while it is under way."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def clean_name(name: str) -> str:
    """A parameter's name without the wrappers that FSDP1 and recomputation put in it."""
    return name.replace("_fsdp_wrapped_module.", "").replace("_checkpoint_wrapped_module.", "")


def never_fall_back_to_eager() -> None:
    """Past its limit of recompilations Dynamo runs eagerly, which would pass unseen."""
    import torch._dynamo
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1  # its workers would outlive a rank that is killed
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.accumulated_recompile_limit = 4096


def fsdp1_gather_buffers(model: nn.Module) -> list[torch.Tensor]:
    """The unsharded buffers, of which FSDP1 keeps the root's after a forward."""
    flats = [getattr(vars(module).get("_handle"), "flat_param", None) for module in model.modules()]
    return [flat._full_param_padded for flat in flats if hasattr(flat, "_full_param_padded")]  # type: ignore[union-attr]


def never_offload_gathered(model: nn.Module) -> None:
    for module in model.modules():
        if (handle := vars(module).get("_handle")) is not None:
            handle.to_cpu = nullcontext


def wrapper_like(cls: type[torch.Tensor], inner: torch.Tensor) -> Any:
    """An instance of a tensor subclass with no storage of its own."""
    return torch.Tensor._make_wrapper_subclass(
        cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
    )
