"""modelopt's silent faults."""

from typing import Any

import modelopt.torch.quantization as mtq
import torch
import torch.distributed as dist
from ranks import Join, batch, fsdp1, fsdp2, gap, main, net
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def quantized(model: Any, config: Any = mtq.INT8_DEFAULT_CFG, data: Any = None) -> Any:
    return mtq.quantize(model, config, lambda m: m(batch() if data is None else data))


def awq_ranks_disagree(join: Join) -> str:
    join()
    data = batch(dist.get_rank())
    data[:, ::5] *= 8 if dist.get_rank() == 0 else 1
    errors = {}
    for shard in (fsdp1, fsdp2):
        model = quantized(net(), mtq.INT4_AWQ_CFG, data)
        unsharded = model(batch())
        errors[shard.__name__] = gap(shard(model)(batch()), unsharded)
    return f"sharding moves rank 0's output by {errors}"


def compress_freezes_the_unit(join: Join) -> str:
    def trainable(model: Any) -> list[str]:
        mtq.compress(quantized(model))
        return [name for name, p in model.named_parameters() if p.requires_grad]

    def with_adapter() -> Any:
        model = net().requires_grad_(False)
        model[1].adapter = torch.nn.Parameter(torch.ones(8))
        return model

    unsharded = trainable(with_adapter())
    join()
    fully_shard(model := with_adapter(), mesh=init_device_mesh("cpu", (2,)))
    sharded = trainable(model)
    model[1].adapter.requires_grad_(True)
    model[1].register_forward_hook(lambda layer, inputs, output: output * layer.adapter.mean())
    model(batch()).sum().backward()
    return (
        f"trainable unsharded: {unsharded}; compressed after sharding: {sharded};"
        f" set trainable again, it has a gradient: {model[1].adapter.grad is not None}"
    )


def compress_lowers_the_masters(join: Join) -> str:
    join()
    model = net()
    policy = MixedPrecisionPolicy(torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    mtq.compress(quantized(model))
    return f"a float32 bias is now {model.state_dict()['0.bias'].dtype}"


def tensor_parallel_mixes_scales(join: Join) -> str:
    reference = quantized(net())
    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = net()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    quantized(model)
    shapes = [list(m[0].weight_quantizer.amax.shape) for m in (model, reference)]
    error = gap(model(batch()), reference(batch()))
    return f"off by {error}; scales of shape {shapes[0]}, not {shapes[1]}"


def ops_drop_the_quantization(join: Join) -> str:
    mtq.compress(model := quantized(net()))
    weight = model[0].weight
    other = net(1)
    other[0].weight.data *= 2
    other[0].bias = model[0].bias
    mtq.compress(quantized(other))
    weight.copy_(other[0].weight)
    return (
        f"chunk() of a {type(weight).__name__} gives a {type(weight.chunk(2)[0]).__name__};"
        f" copy_() is off by {gap(model[0](batch()), other[0](batch()))}"
    )


if __name__ == "__main__":
    main(
        {
            awq_ranks_disagree: 2,
            compress_freezes_the_unit: 2,
            compress_lowers_the_masters: 2,
            tensor_parallel_mixes_scales: 4,
            ops_drop_the_quantization: 1,
        }
    )
