"""Prepared models on real ranks: three of them, and then two that load what those saved."""

import contextlib
import importlib.util
from functools import partial

import pytest
import shardable_sharding as sharding
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shardable_models import Block, assert_same, batch, cast, layer, model, output_and_gradient
from shardable_sharding import GENERATIONS, assert_exports, assert_matches, fsdp1, mesh, shard
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from on_ranks import device
from qfsdp_matrix import shardable

KINDS = (
    ("bitsandbytes/int8", "fsdp1"),
    ("bitsandbytes/nf4_double_quant", "fsdp2"),
    ("torchao/nf4", "fsdp1"),
    ("ReadsInBackward", "fsdp2"),
)
STORED = (
    *("bitsandbytes/int8", "bitsandbytes/nf4_double_quant", "native/int8"),
    *(["hqq/int4"] if importlib.util.find_spec("hqq") else []),  # an offline host may lack it
    *("torchao/int8_weight_only", "torchao/nf4"),
)
NF4 = "bitsandbytes/nf4"


def preload():
    import bitsandbytes  # noqa: F401
    import torchao.prototype.quantized_training  # noqa: F401


def refused(text):
    return pytest.raises(NotImplementedError, match=text)


def holds_its_share_block_by_block(generation, folder):
    """Also the way in for a model that fits on no rank: no two blocks are ever whole."""
    width, depth, world = 256, 4, dist.get_world_size()
    start, blocks = sharding.live_bytes(), []
    for _ in range(depth):
        block = Block("bitsandbytes/int8", torch.float32, width)
        block(batch(width=width))
        shardable.prepare_(block, for_fsdp1=generation == "fsdp1")
        if generation == "fsdp1":  # with the adapter in its unit, the bytes would get a gradient
            blocks.append(fsdp1(block, auto_wrap_policy=shardable.wrap_policy(block, [])))
        else:
            blocks.append(fsdp.fully_shard(block, mesh=mesh()))
    whole = nn.Sequential(*blocks)
    whole = fsdp1(whole) if generation == "fsdp1" else fsdp.fully_shard(whole, mesh=mesh())
    # Codes, and then as float32 the scales, the bias, the norm and the adapter.
    share = depth * (width * width + 4 * width * (1 + 1 + 2 + 4)) / world
    assert share <= sharding.live_bytes() - start <= 1.05 * share
    output_and_gradient(whole, batch(width=width))
    whole.zero_grad()
    gradients = depth * 4 * 4 * width / world  # the adapters', which FSDP1 frees only later
    assert sharding.live_bytes() - start <= 1.05 * share + gradients


def _train(built, optimizer):
    output_and_gradient(built, batch())
    optimizer.step()
    optimizer.zero_grad()


def _with_optimizer(built):
    return built, torch.optim.AdamW(built.parameters(), lr=0.01, weight_decay=0.5)


def training_stops_and_resumes(generation, folder):
    """Three ranks take a step and save. Two load that into a used model, and take the next."""
    resuming, path = dist.get_world_size() == 2, folder.parent / f"training-{generation}"
    sharded, optimizer = _with_optimizer(shard(model(NF4, seed=int(resuming)), generation))
    _train(sharded, optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer), strict=True))
    if not resuming:
        dcp.save(state, checkpoint_id=path)
        return
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        sharded, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    _train(sharded, optimizer)
    reference = _with_optimizer(model(NF4))
    for _ in range(2):
        _train(*reference)
    expected = reference[0].state_dict()
    for key, value in shardable.full_state_dict(sharded).items():
        if "lora" in key:
            torch.testing.assert_close(value, expected[key].cpu())
        else:
            assert_same(value, expected[key])


def no_more_collectives_than_a_float_model(generation, folder):
    def count(built):
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        output_and_gradient(built, batch())
        return group._get_sequence_number_for_group() - before

    floats = model("Buffers")
    for block in floats:
        block.base = nn.Linear(64, 64, device=device()).requires_grad_(False)
    with pytest.warns(UserWarning, match="found no quantized"):
        floats = shard(floats, generation)
    assert count(shard(model(NF4), generation)) == count(floats) > 0


def ties_inside_a_unit(generation, folder):
    def build():
        built = model("Subclass")
        built[1].base.weight = built[0].base.weight
        return built

    tied = shardable.prepare_(build(), for_fsdp1=generation == "fsdp1")
    tied = fsdp1(tied) if generation == "fsdp1" else fsdp.fully_shard(tied, mesh=mesh())
    assert_matches(tied, build())
    assert_exports(tied, build())


def sharded_layers_are_refused(generation, folder):
    built = model("bitsandbytes/nf4_bf16_storage", dtype=torch.bfloat16)
    whole = fsdp1(built) if generation == "fsdp1" else fsdp.fully_shard(built, mesh=mesh())
    with refused("FSDP has sharded it already"):
        shardable.prepare_(whole, for_fsdp1=generation == "fsdp1")
    built = model(NF4)
    whole = shard(built, generation)
    for _ in range(2):  # before FSDP has gathered anything, and after it has freed it
        with refused("while its bytes are sharded"):
            built[0].base(batch())
        output_and_gradient(whole, batch())


READS = (
    lambda module: module.weight + 1,
    lambda module: module.weight.data.clone(),
    lambda module: module.weight.tolist(),
    lambda module: module.weight.data_ptr(),
    lambda module: module.quant_state.absmax.sum(),
    lambda module: setattr(module.weight, "data", torch.ones(1)),
)
WAYS_TO_SHARD = {
    "fsdp2": ("fsdp2", {}),
    "fsdp2-offloaded": ("fsdp2", {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)}),
    "fsdp1": ("fsdp1", {}),
    "fsdp1-flat": ("fsdp1", {"use_orig_params": False}),
    "fsdp1-kept": ("fsdp1", {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}),
}


def a_weight_is_real_only_while_gathered(way, folder):
    generation, options = WAYS_TO_SHARD[way]
    built, reference = model(NF4), model(NF4)
    # So large that under FSDP1 one rank's shard holds all of the layer's bytes.
    built[0].large = nn.Parameter(torch.ones(4096, device=device()), requires_grad=False)
    block, expected = built[0], reference[0].base.weight.data
    base, seen = block.base, []
    shardable.prepare_(built, for_fsdp1=generation == "fsdp1")
    if generation == "fsdp1":
        options = options | {"auto_wrap_policy": shardable.wrap_policy(built, [Block])}
    whole = shard(built, generation, **options)

    def look(*args):
        seen.append(torch.equal(base.weight.data, expected))

    def look_now_and_in_the_backward(module, args, output):
        look()
        output.register_hook(look)

    def assert_absent():
        assert (base.weight.shape, base.weight.quant_state.quant_type) == ((2048, 1), "nf4")
        assert type(base.weight).__name__ == "Params4bit"  # which is how peft tells
        for read in READS:
            with refused("while its bytes are sharded"):
                read(base)

    block.norm.register_forward_hook(look_now_and_in_the_backward)
    assert_absent()
    for _ in range(2):
        assert_matches(whole, reference)
        assert_absent()
    with contextlib.ExitStack() as stack:
        if generation == "fsdp1":
            stack.enter_context(fsdp.FullyShardedDataParallel.summon_full_params(whole))
        else:
            block.unshard()
            stack.callback(block.reshard)
        look()
        with refused("Replacing weight .* once it is sharded"):
            base.weight = reference[1].base.weight
        base.weight.data = reference[1].base.weight.data  # lost, as for a float model
    assert_absent()
    assert_matches(whole, reference)
    assert seen == [True] * 7


def a_setting_reaches_the_gathered_layer(generation, folder):
    built, reference = model("bitsandbytes/int8").eval(), model("bitsandbytes/int8").eval()
    first, second = (block.base for block in built)
    shardable.prepare_(built, for_fsdp1=generation == "fsdp1")
    first.state.threshold = 1.0
    whole = shard(built, generation)
    whole(batch())
    second.state.threshold = 1.0
    for block in reference:
        block.base.state.threshold = 1.0
    assert_same(whole(batch()), reference(batch()))


def compiled_blocks_have_no_graph_break(generation, folder):
    kind = "torchao/int8_weight_only"
    built = shardable.prepare_(model(kind), for_fsdp1=generation == "fsdp1")
    torch.compiler.reset()
    for block in built:
        block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
    whole = shard(built, generation)
    assert_matches(whole, model(kind))
    shardable.load_full_state_dict_(whole, model(kind, seed=1).state_dict())
    assert_matches(whole, model(kind, seed=1))


def a_layer_that_passes_no_gradient_stops_the_backward(generation, folder):
    from torchao import quantization

    def build(config, trains_its_bias=False):
        built = model("control/float_lora")
        quantization.quantize_(built, config())
        for block in built:
            block.base.bias.requires_grad_(trains_its_bias)
        return built

    dynamic = quantization.Int8DynamicActivationInt8WeightConfig
    for config, trains_its_bias, compiles in (
        (dynamic, False, False),
        (dynamic, True, False),
        (dynamic, False, True),
        (quantization.Int8DynamicActivationIntxWeightConfig, False, False),
    ):
        built = shardable.prepare_(build(config, trains_its_bias), for_fsdp1=generation == "fsdp1")
        torch.compiler.reset()
        for block in built if compiles else ():
            block.forward = torch.compile(block.forward, backend="aot_eager")
        output = shard(built, generation)(batch())
        assert_same(output, build(config)(batch()))
        with refused("passes no gradient.*Int8WeightOnlyConfig"):
            output.sum().backward()
    advised = partial(build, quantization.Int8WeightOnlyConfig, trains_its_bias=True)
    assert_matches(shard(advised(), generation), advised())


def a_load_after_a_backward_that_raised(folder):
    other = model(NF4, seed=1, depth=3)
    dcp.save(shard(model(NF4, seed=1, depth=3), "fsdp2").state_dict(), checkpoint_id=folder)

    def load_distributed(sharded):
        state = sharded.state_dict()
        dcp.load(state, checkpoint_id=folder)
        sharded.load_state_dict(state)

    def fail_in_the_backward(module, args, output):
        output.register_hook(lambda gradient: 1 / 0)

    for load in (
        load_distributed,
        partial(shardable.load_full_state_dict_, state=other.state_dict()),
    ):
        sharded = shard(model(NF4, depth=3), "fsdp2")
        hook = sharded[2].norm.register_forward_hook(fail_in_the_backward)
        with hook, pytest.raises(ZeroDivisionError):
            output_and_gradient(sharded, batch())
        if hasattr(sharded, "reset_iter_state"):
            load(sharded)
            assert_matches(sharded, other)
        else:
            assert_exports(sharded, model(NF4, depth=3))
            with refused("FSDP2 would go on with the old weights"):
                load(sharded)


def every_rank_hears_of_a_misfit(generation, folder):
    sharded = shard(model(NF4), generation)
    with pytest.raises(ValueError, match="does not fit the model"):
        shardable.load_full_state_dict_(sharded, model("bitsandbytes/fp4").state_dict())
    shards = get_model_state_dict(sharded)
    with pytest.raises(ValueError, match="holds shards"):
        shardable.load_full_state_dict_(sharded, shards)
    assert_matches(sharded, model(NF4))


def a_checkpoint_of_another_format(generation, folder):
    path = folder / f"fp4-{generation}"
    dcp.save(get_model_state_dict(shard(model("bitsandbytes/fp4"), generation)), checkpoint_id=path)
    sharded = shard(model(NF4, seed=1), generation)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*shardable\.v1_"):
        dcp.load(get_model_state_dict(sharded), checkpoint_id=path)
    assert_matches(sharded, model(NF4, seed=1))


def _bf16(generation):
    if generation == "fsdp1":
        return {"mixed_precision": fsdp.MixedPrecision(param_dtype=torch.bfloat16)}
    return {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}


def _with_float32_adapters(kind):
    built = model(kind, dtype=torch.bfloat16)
    for block in built:
        block.lora.float()
    return built


def a_bfloat16_model_with_float32_adapters(generation, folder):
    kind, options = "torchao/int8_weight_only", _bf16(generation)
    built = shardable.prepare_(_with_float32_adapters(kind), for_fsdp1=generation == "fsdp1")
    if generation == "fsdp1":
        options["auto_wrap_policy"] = shardable.wrap_policy(built, [Block])
    sharded = shard(built, generation, **options)
    assert_matches(sharded, model(kind, dtype=torch.bfloat16), torch.bfloat16)
    assert_exports(sharded, _with_float32_adapters(kind))


def a_float32_model_under_fsdp1_mixed_precision(folder):
    """It works with the arguments and the policy that it needs, and finds them if it has none."""
    built = shardable.prepare_(model("Buffers"), for_fsdp1=True, storage_dtype=torch.bfloat16)
    told = fsdp1(built, auto_wrap_policy=shardable.wrap_policy(built, [Block]), **_bf16("fsdp1"))
    untold = shard(shardable.prepare_(model("Buffers")), "fsdp1", **_bf16("fsdp1"))
    assert list(told.state_dict()) == list(untold.state_dict())
    for sharded in told, untold:
        assert_exports(sharded, model("Buffers"))
        assert_matches(sharded, cast(model("Buffers"), torch.bfloat16), torch.bfloat16)


def a_bias_that_bitsandbytes_casts_is_still_gathered(folder):
    first, second = (shard(model(NF4, seed), "fsdp2", **_bf16("fsdp2")) for seed in (0, 1))
    second(batch())
    shardable.load_full_state_dict_(second, model(NF4).state_dict())
    assert_same(second(batch()), first(batch()))


def flat_parameters_at_an_odd_address(folder):
    def build():
        built = model("Parameters", dtype=torch.bfloat16)
        built[0].odd = nn.Parameter(built[0].norm.bias[:1].clone(), requires_grad=False)
        return built

    built = shardable.prepare_(build(), for_fsdp1=True)
    policy = shardable.wrap_policy(built, list(built))
    sharded = fsdp1(built, auto_wrap_policy=policy, use_orig_params=False)
    with pytest.warns(UserWarning, match="unaligned address"):
        assert_matches(sharded, build(), torch.bfloat16)
    assert_exports(sharded, build())
    with refused("from inside an FSDP unit"):
        shardable.full_state_dict(built[0].base)


def offloaded(folder):
    sharded = shard(model(NF4), "fsdp2", offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False))
    assert_matches(sharded, model(NF4))
    assert_exports(sharded, model(NF4))


def tensor_parallel_is_refused(folder):
    for style in ColwiseParallel(), RowwiseParallel():
        prepared = shardable.prepare_(layer("native/int8"))
        with refused("(?i)tensor parallel"):
            parallelize_module(prepared, mesh(), style)
    split = parallelize_module(layer("native/int8"), mesh(), ColwiseParallel())
    with refused("split by tensor parallel"):
        shardable.prepare_(split)


def rank_cases(world):
    check = sharding.train_and_save if world == 3 else sharding.load_at_another_world_size
    cases = {f"{kind}-{g}": partial(check, kind, g) for kind, g in KINDS}
    cases |= {f"resumes-{g}": partial(training_stops_and_resumes, g) for g in GENERATIONS}
    if world == 3:
        return cases
    on_both = (
        no_more_collectives_than_a_float_model,
        ties_inside_a_unit,
        sharded_layers_are_refused,
        every_rank_hears_of_a_misfit,
        a_checkpoint_of_another_format,
        a_bfloat16_model_with_float32_adapters,
        holds_its_share_block_by_block,
        a_setting_reaches_the_gathered_layer,
        compiled_blocks_have_no_graph_break,
        a_layer_that_passes_no_gradient_stops_the_backward,
    )
    on_one = (
        a_float32_model_under_fsdp1_mixed_precision,
        a_bias_that_bitsandbytes_casts_is_still_gathered,
        flat_parameters_at_an_odd_address,
        offloaded,
        a_load_after_a_backward_that_raised,
        tensor_parallel_is_refused,
    )
    cases |= {f"{case.__name__}-{g}": partial(case, g) for case in on_both for g in GENERATIONS}
    cases |= {f"real-{w}": partial(a_weight_is_real_only_while_gathered, w) for w in WAYS_TO_SHARD}
    cases |= sharding.stored_checkpoints(STORED)
    by_a26d01f = "bitsandbytes/nf4_double_quant", "fsdp2", "fsdp2-torch2.11"
    cases["stored-on-torch-2.11"] = partial(sharding.load_stored, *by_a26d01f)
    return cases | {case.__name__: case for case in on_one}
