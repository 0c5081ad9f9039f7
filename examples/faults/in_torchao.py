"""torchao's silent faults."""

from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from ranks import Join, batch, fsdp1, fsdp2, gap, main, net
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_, to_nf4
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

FULL = StateDictOptions(full_state_dict=True)


def quantized(model: Any, config: Any = Int8WeightOnlyConfig) -> Any:
    quantize_(model, config())
    return model


def float8(model: Any) -> Any:
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config)


def warm_model_stays_float(join: Join) -> str:
    floats, expected = net()(batch()), quantized(net())(batch())
    join()
    model = fsdp2(net())
    model(batch()).sum().backward()
    output = quantized(model)(batch())
    return f"{gap(output, floats)} from the float model, {gap(output, expected)} from the int8 one"


def state_dict_holds_one_shard(join: Join) -> str:
    join()
    int8: Any = get_model_state_dict(quantized(fsdp2(net())), options=FULL)["0.weight"]
    fp8: Any = get_model_state_dict(float8(fsdp2(net())), options=FULL)["0.weight"]
    return f"of 256 rows, this rank has {[len(t.to_local()) for t in (int8.qdata, fp8._tensor)]}"


def fsdp1_ignores_float8_weights(join: Join) -> str:
    join()
    saved, other = fsdp1(float8(net(0))), fsdp1(float8(net(1)))
    held = saved.module[0].weight._tensor.numel()
    dcp.save(get_model_state_dict(saved), checkpoint_id="checkpoint")
    dcp.load(state := get_model_state_dict(other), checkpoint_id="checkpoint")
    set_model_state_dict(other, state)
    error = gap(other(batch()), saved(batch()))
    return f"a rank holds {held} of {256 * 128} values; a restored model is off by {error}"


def tensor_parallel_changes_scales(join: Join) -> str:
    expected = float8(net())(batch())
    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = float8(net())
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return f"off by {gap(fsdp2(model, mesh=mesh['dp'])(batch()), expected)}"


def swapped_layers_leave_fsdp1(join: Join) -> str:
    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    qat = QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int8, "per_channel"), step="prepare")
    held = {}
    for name, convert in (
        ("float8", convert_to_float8_training),
        ("qat", lambda m: quantized(m, lambda: qat)),
    ):
        model = net()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model = convert(fsdp1(model, device_mesh=mesh["dp"]))
        state: Any = get_model_state_dict(model, options=FULL)
        held[name] = state["2.bias"].numel()
    return f"of a bias's 128 values, the full state dict has {held}"


def tie_is_broken(join: Join) -> str:
    tied = {}
    for name, convert in (
        ("int8_training", lambda m: quantized(m, int8_weight_only_quantized_training)),
        ("float8_all_gather", float8),
    ):
        model: Any = nn.Sequential(nn.Embedding(256, 128), nn.Linear(128, 256))
        model[0].weight = model[1].weight
        convert(model)
        tied[name] = model[0].weight is model[1].weight
    return f"still tied: {tied}"


def loading_keeps_the_old_scale(join: Join) -> str:
    join()
    saved, used = fsdp2(float8(net(0))), fsdp2(float8(net(1)))
    used(batch()).sum().backward()
    torch.optim.SGD(used.parameters(), lr=0.01).step()
    precompute_float8_dynamic_scale_for_fsdp(used)
    dcp.save(get_model_state_dict(saved), checkpoint_id="checkpoint")
    dcp.load(state := get_model_state_dict(used), checkpoint_id="checkpoint")
    set_model_state_dict(used, state)
    stale = gap(used(batch()), saved(batch()))
    precompute_float8_dynamic_scale_for_fsdp(used)
    return f"off by {stale}, and by {gap(used(batch()), saved(batch()))} after precomputing again"


@torch.no_grad()
def ops_give_other_results(join: Join) -> str:
    int8, gathered = quantized(net())[0].weight, float8(net())[0].weight
    training = quantized(net(), int8_weight_only_quantized_training)[0].weight
    nf4 = to_nf4(net()[0].weight * torch.rand(256, 1), 64, 64)
    experts = nn.Linear(128, 64)
    experts.weight = nn.Parameter(torch.randn(4, 64, 128) * torch.rand(4, 64, 1))
    fp8 = quantized(experts, Float8WeightOnlyConfig).weight
    cloned = gap(nf4.clone().get_original_weight(), nf4.get_original_weight())
    zeros = nf4.new_zeros((128, 128)).get_original_weight()
    reshaped = gap(fp8.reshape(-1, 128).dequantize(), fp8.dequantize().flatten(0, 1))
    return "; ".join(
        [
            f"int8 to(bfloat16) is {int8.to(torch.bfloat16).dtype}",
            f"NF4 to(bfloat16) is a {type(nf4.to(torch.bfloat16)).__name__}",
            f"NF4 clone() is off by {cloned}",
            f"NF4 new_zeros() holds {zeros.abs().max():.2g}",
            f"float8 reshape() is off by {reshaped}",
            f"int8 training reshape(2, 128, 128) is {list(training.reshape(2, 128, 128).shape)}",
            f"int8 training view(-1) is {list(training.view(-1).shape)}",
            f"float8 all-gather cat() is a {type(torch.cat([gathered, gathered])).__name__}",
        ]
    )


if __name__ == "__main__":
    main(
        {
            warm_model_stays_float: 2,
            state_dict_holds_one_shard: 2,
            fsdp1_ignores_float8_weights: 2,
            tensor_parallel_changes_scales: 4,
            swapped_layers_leave_fsdp1: 4,
            loading_keeps_the_old_scale: 2,
            tie_is_broken: 1,
            ops_give_other_results: 1,
        }
    )
