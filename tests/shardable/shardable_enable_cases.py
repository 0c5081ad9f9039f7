"""Hand-written jobs under `shardable.enable()`, which make no other call of ours."""

from dataclasses import replace
from functools import partial

import plain_process
import pytest
import torch
import torch.distributed as dist
from shardable_models import Block, assert_same, batch, model, output_and_gradient
from shardable_sharding import assert_exports, assert_matches, fsdp1, mesh
from shardable_story_cases import enabled
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard  # by name, before `enable`

from on_ranks import DEVICE, device
from qfsdp_matrix import shardable

NF4, QLORA = "bitsandbytes/nf4", "bitsandbytes/qlora"


def preload():
    global wan
    import shardable_diffusers as wan


def _by_blocks(built, **options):
    for unit in (*built, built):
        fully_shard(unit, mesh=mesh(), **options)
    return built


def _is_prepared(built):
    return any(path.endswith(".shardable") for path, _ in built.named_modules())


def a_plain_loop(kind, version, folder):
    with enabled("prepared 2 "):
        if version == 2:
            sharded = _by_blocks(model(kind))
        else:
            sharded = fsdp1(model(kind), auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]))
        assert_matches(sharded, model(kind))
    assert_exports(sharded, model(kind))
    held = [p for name, p in sharded.named_parameters() if ".shardable." in name]
    everyones = torch.tensor(
        [sum(getattr(p, "_local_tensor", p).nbytes for p in held)], device=device()
    )
    dist.all_reduce(everyones)
    whole = [
        p for name, p in shardable.prepare_(model(kind)).named_parameters() if ".shardable." in name
    ]
    assert everyones == sum(p.nbytes for p in whole)


def whole_state_dicts_have_the_librarys_format(version, folder):
    whole = states.StateDictOptions(full_state_dict=True)
    from_rank_0 = replace(whole, broadcast_from_rank0=True, strict=False)
    other = model(NF4, seed=1)
    with shardable.enable():
        sharded = _by_blocks(model(NF4)) if version == 2 else fsdp1(model(NF4))
        saved = states.get_model_state_dict(sharded, options=whole)
        assert_same(saved, model(NF4).state_dict())

        states.set_model_state_dict(sharded, other.state_dict(), options=whole)
        assert_matches(sharded, other)

        base = {key: value for key, value in saved.items() if ".base." in key}
        given = base if dist.get_rank() == 0 else {}
        left = states.set_model_state_dict(sharded, given, options=from_rank_0).missing_keys
        assert set(left) == saved.keys() - base.keys() != set()
        assert_same(states.get_model_state_dict(sharded, options=whole), other.state_dict() | base)

        no_scales = {key: value for key, value in saved.items() if "absmax" not in key}
        with pytest.raises(ValueError, match=r"Missing keys: 0\.base\.weight\.absmax"):
            states.set_model_state_dict(sharded, no_scales, options=whole)


def it_ends_with_its_block(folder):
    with shardable.enable():
        pass
    assert not _is_prepared(_by_blocks(model(QLORA, dtype=torch.bfloat16)))


def a_model_that_is_never_sharded_is_left(folder):
    with enabled("prepared 2 "):
        teacher = model(NF4)
        assert_matches(_by_blocks(model(NF4)), teacher)
    assert not _is_prepared(teacher)


class Router(nn.Linear):
    """Small integers beside floats, which are no codes."""

    def __init__(self):
        super().__init__(64, 64, device=device())
        self.requires_grad_(False)
        self.register_buffer("counts", torch.zeros(4, dtype=torch.int32, device=device()))

    def forward(self, x):
        self.counts += 1
        return super().forward(x)


def a_float_model_is_left(folder):
    with enabled("changed nothing. The sharded model has no quantized layer"):
        sharded = _by_blocks(nn.Sequential(Router()))
        sharded(batch())
    assert list(sharded.state_dict()) == ["0.weight", "0.bias", "0.counts"]


def ignored_parameters_are_left(folder):
    built = model(NF4)
    with enabled("prepared 1 Linear4bit"):
        sharded = _by_blocks(built, ignored_params={built[0].base.weight})
        assert_matches(sharded, model(NF4))
    assert not _is_prepared(built[0])


def trainable_quantized_weights_are_left(folder):
    def job():
        built = model("torchao/int8_training")
        built.requires_grad_(True)
        return output_and_gradient(_by_blocks(built), batch())

    expected = job()
    with enabled("changed nothing. It left quantized layers as they are: Preparing base"):
        assert_same(job(), expected)


def no_rank_prepares_what_one_cannot(folder):
    built = model("Buffers").to("meta" if dist.get_rank() else device())
    with enabled("Another rank cannot prepare"):
        sharded = _by_blocks(built).to_empty(device=DEVICE)
        for buffer in sharded.buffers():
            buffer.zero_()
        sharded(batch())
    assert not _is_prepared(sharded)


def a_job_that_would_compute_wrongly_is_stopped(folder):
    built = model(QLORA, dtype=torch.bfloat16)
    built[0].base.shardable = "taken"
    with (
        shardable.enable(),
        pytest.raises(RuntimeError, match=r"stopped this job.*attribute named"),
    ):
        _by_blocks(built, mp_policy=fsdp.MixedPrecisionPolicy(torch.float16))


def wan_with_int8_under_fsdp1(folder):
    """It keeps some parameters in float32, which FSDP1 cannot flatten with the rest."""

    def build():
        loaded = wan.load(wan.checkpoint(folder.parent), "int8", torch.float16)
        return wan.adapted(loaded)

    def output(built):
        return plain_process.wan_output(built, torch.float16)

    reference, inner = build(), build()
    policy = fsdp.wrap.ModuleWrapPolicy({type(inner.blocks[0])})
    with enabled("Linear8bitLt layers"):
        sharded = fsdp1(inner, auto_wrap_policy=policy)
        actual = output(sharded)
    assert_same(actual.detach(), output(reference).detach())
    actual.float().square().sum().backward()
    assert any(p.grad is not None and p.grad.any() for p in sharded.parameters())


def wan_is_saved_from_its_shards(folder):
    path = wan.checkpoint(folder.parent)
    built, expected = wan.load(path, "nf4"), wan.output(wan.load(path, "nf4"))
    with enabled("Linear4bit layers"):
        for unit in (*built.blocks, built):
            fully_shard(unit, mesh=mesh())
        assert_same(wan.output(built), expected)
    with pytest.raises(NotImplementedError, match=r"Call shardable\.save_pretrained"):
        built.save_pretrained(folder / "no")
    built.save_pretrained(folder / "method", state_dict=shardable.full_state_dict(built))
    shardable.save_pretrained(built, folder / "ours")
    for name in "method", "ours":
        plain_process.expect(folder / name, expected)


def wan_with_layerwise_casting(folder):
    def build():
        built = wan.load(wan.checkpoint(folder.parent), None)
        built.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        return built.to(device())

    built = build()
    with enabled("Linear layers"):
        for unit in (*built.blocks, built):
            fully_shard(unit, mesh=mesh())
        assert_same(wan.output(built), wan.output(build()))


def rank_cases(world):
    if world != 2:
        return {}
    cases = {
        f"plain-{kind}-fsdp{version}": partial(a_plain_loop, kind, version)
        for kind, version in [(NF4, 2), (NF4, 1), ("torchao/int8_weight_only", 1)]
    }
    for version in 1, 2:
        cases[f"whole-fsdp{version}"] = partial(whole_state_dicts_have_the_librarys_format, version)
    others = (
        it_ends_with_its_block,
        a_model_that_is_never_sharded_is_left,
        a_float_model_is_left,
        ignored_parameters_are_left,
        trainable_quantized_weights_are_left,
        no_rank_prepares_what_one_cannot,
        a_job_that_would_compute_wrongly_is_stopped,
        wan_with_int8_under_fsdp1,
        wan_is_saved_from_its_shards,
        wan_with_layerwise_casting,
    )
    return cases | {case.__name__: case for case in others}
