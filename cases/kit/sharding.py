"""Shards a model with either generation of FSDP."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from .setups import Assignment, Sharding
from .torch_private import tree_map_only


def state_on_rank0(model: nn.Module) -> dict[str, Any]:
    return model.state_dict() if dist.get_rank() == 0 else {}


def load_from_rank0(model: nn.Module, state: dict[str, Any]) -> nn.Module:
    how = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, state, options=how)
    return model


def each_block(model: nn.Module, blocks: list[str]) -> list[nn.Module]:
    return [model.get_submodule(name) for name in blocks]


def and_each_adapter(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    adapters = [layer for name, layer in model.named_modules() if "lora" in name]
    return units + [layer for layer in adapters if list(layer.parameters(recurse=False))]


def wrap_these(units: list[nn.Module]) -> Any:
    return partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__)


def whole_mesh(mesh: Any) -> Any:
    return mesh


def sub_mesh(mesh: Any) -> Any:
    return mesh["dp"]


def with_fsdp2(model: nn.Module, units: list[nn.Module], **options: Any) -> nn.Module:
    for unit in (*units, model):
        fsdp.fully_shard(unit, **options)
    return model


def with_fsdp1(model: nn.Module, device: torch.device, **options: Any) -> nn.Module:
    return fsdp.FullyShardedDataParallel(model, device_id=device, **options)


def assignments(sharding: Sharding, from_rank0: bool) -> Iterator[Assignment]:
    """They leave `model` sharded: each of its `blocks` is a unit, inside the root's."""
    broadcasts = from_rank0 and sharding.fsdp != "fsdp1"
    if broadcasts:
        yield "state", state_on_rank0
    yield from (("model", step) for step in sharding.before_sharding)
    if sharding.fsdp:
        yield "units", each_block
    mesh = sub_mesh if "dp" in (sharding.mesh_names or ()) else whole_mesh
    if sharding.fsdp == "fsdp2":
        yield "model", partial(with_fsdp2, mesh=mesh, **sharding.options)
    elif sharding.fsdp == "fsdp1":
        if sharding.adapters_apart:
            yield "units", and_each_adapter
        options: dict[str, Any] = {"auto_wrap_policy": wrap_these, "use_orig_params": True}
        if sharding.mesh_names:
            options["device_mesh"] = mesh
        if from_rank0:
            options["sync_module_states"] = True
        yield "model", partial(with_fsdp1, **(options | dict(sharding.options)))
    if broadcasts:
        yield "model", load_from_rank0


def sum_gradients_like_fsdp2(model: nn.Module, blocks: list[str]) -> None:
    """Give an unsharded model the autograd node that FSDP2 puts on each unit's inputs.

    With it, the gradients from inside a block are summed before those from outside. Another order
    changes the last bit, which a recipe that quantizes gradients turns into a whole step.
    """

    def through_a_node(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor) if tensor.requires_grad else tensor

    def hook(_: nn.Module, *inputs: Any) -> Any:
        return tree_map_only(torch.Tensor, through_a_node, inputs)

    for name, module in model.named_modules():
        if name in blocks:
            module.register_forward_pre_hook(hook, with_kwargs=True)
