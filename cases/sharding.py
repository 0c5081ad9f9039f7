"""Shards a model as a scenario asks, with either generation of FSDP."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from qfsdp_matrix import torch_private

from .lora import Lora, LowRank
from .scenarios import Scenario


class Sharder:
    def __init__(self, generation: str, scenario: Scenario, device: torch.device) -> None:
        self._generation, self._scenario, self._device = generation, scenario, device

    @cached_property
    def _mesh(self) -> DeviceMesh:
        ranks, kind = dist.get_world_size(), self._device.type
        if self._scenario.hsdp:
            return init_device_mesh(kind, (ranks // 2, 2), mesh_dim_names=("replicate", "shard"))
        if self._scenario.tensor_parallel:
            return init_device_mesh(kind, (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
        return init_device_mesh(kind, (ranks,))

    def shard(self, model: nn.Module, blocks: list[str], sync: bool = False) -> nn.Module:
        """`sync` has FSDP1 take the weights from rank 0."""
        mesh = self._mesh
        if self._scenario.tensor_parallel:
            _parallelize(model, mesh["tp"])
            mesh = mesh["dp"]
        for name in blocks:
            if self._scenario.recompute:
                model.set_submodule(
                    name, torch_private.checkpoint_wrapper(model.get_submodule(name))
                )
            if self._scenario.compile:
                torch_private.never_fall_back_to_eager()
                # Inductor's fused kernels round differently from the reference's, which a
                # quantizer magnifies. This backend traces all the same, and keeps the bits.
                model.get_submodule(name).compile(backend="aot_eager")
        units = [model.get_submodule(name) for name in blocks]
        if self._generation == "fsdp1":
            return self._fsdp1(model, units, mesh, sync)
        return self._fsdp2(model, units, mesh)

    def _fsdp2(self, model: nn.Module, units: list[nn.Module], mesh: DeviceMesh) -> nn.Module:
        options: dict[str, Any] = {"mesh": mesh}
        if self._scenario.param_dtype:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(self._scenario.param_dtype)
        if self._scenario.cpu_offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(self._device.type == "cuda")
        for unit in (*units, model):
            fsdp.fully_shard(unit, **options)
        return model

    def _fsdp1(
        self, model: nn.Module, units: list[nn.Module], mesh: DeviceMesh, sync: bool
    ) -> nn.Module:
        scenario = self._scenario
        if scenario.flat_params:
            # A flat parameter is all frozen or all trainable, so users wrap their adapters apart.
            units += [module for module in model.modules() if isinstance(module, LowRank)]
        strategies = fsdp.ShardingStrategy
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__),
            device_id=self._device,
            device_mesh=mesh if scenario.hsdp or scenario.tensor_parallel else None,
            sharding_strategy=strategies.HYBRID_SHARD if scenario.hsdp else strategies.FULL_SHARD,
            mixed_precision=fsdp.MixedPrecision(param_dtype=scenario.param_dtype),
            cpu_offload=fsdp.CPUOffload(offload_params=scenario.cpu_offload),
            use_orig_params=not scenario.flat_params,
            sync_module_states=sync,
        )


def sum_gradients_like_fsdp2(model: nn.Module, blocks: list[str]) -> None:
    """Give an unsharded model the autograd node that FSDP2 puts on each unit's inputs.

    With it, the gradients from inside a block are summed before those from outside. Another order
    changes the last bit, which a recipe that quantizes gradients turns into a whole step.
    """

    def through_a_node(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor) if tensor.requires_grad else tensor

    def hook(_: nn.Module, *inputs: Any) -> Any:
        return torch_private.tree_map_only(torch.Tensor, through_a_node, inputs)

    for name, module in model.named_modules():
        if name in blocks:
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _parallelize(model: nn.Module, mesh: DeviceMesh) -> None:
    """Split a feed-forward block: `up` by its outputs, then `down` by its inputs."""
    if not isinstance(model.get_submodule("up"), Lora):
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return
    parallelize_module(model, mesh, {"up.base": ColwiseParallel(), "down.base": RowwiseParallel()})
    _parallelize_lora(model.get_submodule("up.lora"), mesh, {"b": Shard(0)}, Replicate(), Shard(-1))
    _parallelize_lora(
        model.get_submodule("down.lora"), mesh, {"a": Shard(1)}, Shard(-1), Replicate()
    )


def _parallelize_lora(
    lora: nn.Module, mesh: DeviceMesh, split: Mapping[str, Shard], takes: Any, gives: Any
) -> None:
    for name, parameter in list(lora.named_parameters()):
        placed = distribute_tensor(parameter.detach(), mesh, [split.get(name, Replicate())])
        lora.register_parameter(name, nn.Parameter(placed))
    lora.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh, [takes]))
    lora.register_forward_hook(lambda _, x, y: y.redistribute(mesh, [gives]).to_local())
