"""Splits a feed-forward block over a pair of ranks, with torch's own styles."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def parallelize(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """`up` by its outputs, then `down` by its inputs."""
    if not hasattr(model.up, "lora"):
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return model
    parallelize_module(model, mesh, {"up.base": ColwiseParallel(), "down.base": RowwiseParallel()})
    _parallelize_lora(model.get_submodule("up.lora"), mesh, {"b": Shard(0)}, Replicate(), Shard(-1))
    _parallelize_lora(
        model.get_submodule("down.lora"), mesh, {"a": Shard(1)}, Shard(-1), Replicate()
    )
    return model


def _parallelize_lora(
    lora: nn.Module, mesh: DeviceMesh, split: Mapping[str, Shard], takes: Any, gives: Any
) -> None:
    for name, parameter in list(lora.named_parameters()):
        placed = distribute_tensor(parameter.detach(), mesh, [split.get(name, Replicate())])
        lora.register_parameter(name, nn.Parameter(placed))
    lora.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh, [takes]))
    lora.register_forward_hook(lambda _, x, y: y.redistribute(mesh, [gives]).to_local())
