"""Splits a feed-forward block over a pair of ranks, with torch's own styles."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def parallelize(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}  # by your layers' names
    return parallelize_module(model, mesh["tp"], plan)


def parallelize_with_adapters(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    plan = {"up.base": ColwiseParallel(), "down.base": RowwiseParallel()}  # by your layers' names
    parallelize_module(model, pair := mesh["tp"], plan)
    up, down = model.get_submodule("up.lora"), model.get_submodule("down.lora")
    for lora, placements in ((up, (Replicate(), Shard(0))), (down, (Shard(1), Replicate()))):
        for name, placement in zip("ab", placements, strict=True):
            placed = distribute_tensor(lora.get_parameter(name).detach(), pair, [placement])
            lora.register_parameter(name, nn.Parameter(placed))
    up.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], pair, [Replicate()]))
    up.register_forward_hook(lambda _, x, y: y.redistribute(pair, [Shard(-1)]).to_local())
    down.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], pair, [Shard(-1)]))
    down.register_forward_hook(lambda _, x, y: y.redistribute(pair, [Replicate()]).to_local())
    return model
