"""Shards a model with either generation of FSDP."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from .setups import Setup
from .torch_private import tree_map_only


def adapter_layers(model: nn.Module) -> list[nn.Module]:
    named = model.named_modules()
    return [layer for name, layer in named if "lora" in name and [*layer.parameters(recurse=False)]]


def wrap_these(units: list[nn.Module]) -> Any:
    return partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__)


def shard(setup: Setup, model: nn.Module, blocks: list[str], sync: bool = False) -> nn.Module:
    """Each block is a unit, inside the root's. `sync` has FSDP1 take the weights from rank 0."""
    sharding = setup.sharding
    if sharding.fsdp is None:
        return model
    if sharding.fsdp == "fsdp1" and not sharding.mesh_names:
        mesh = None
    else:
        mesh = setup.mesh["dp"] if sharding.on_a_sub_mesh else setup.mesh
    units = [model.get_submodule(name) for name in blocks]
    if sharding.adapters_apart:
        units += adapter_layers(model)
    options: dict[str, Any] = {
        name: setup.run(value, model=model) if callable(value) else value
        for name, value in sharding.options.items()
    }
    if sharding.fsdp == "fsdp2":
        for unit in (*units, model):
            fsdp.fully_shard(unit, mesh=mesh, **options)
        return model
    return fsdp.FullyShardedDataParallel(
        model,
        device_id=setup.process.device,
        device_mesh=mesh,
        sync_module_states=sync,
        **({"auto_wrap_policy": wrap_these(units), "use_orig_params": True} | options),
    )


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
