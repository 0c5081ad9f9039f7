"""Each scenario takes effect: what it promises is seen on real ranks, and is not seen in `base`."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import on_ranks
from product import run
from qfsdp_adapters.control import Control
from qfsdp_cases import scenarios
from qfsdp_cases.kit import building, tensors, weights
from qfsdp_cases.kit.setups import Process, Setup, Sharding
from qfsdp_cases.kit.subjects import free_root
from qfsdp_cases.stacks import accelerate_scenario
from qfsdp_matrix import Recipe, native
from qfsdp_matrix.shardable.core.layer import layers_of

RANKS = 4


def everyones(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return values


class Seen:
    """One training step of a float model in a scenario."""

    def __init__(self, names, fsdp, frozen):
        self.calls, self.quantized_after_calls = [], None
        order = "after" if "warm" in names else "before"
        self.frozen = frozen
        recipe = scenarios.recipe_for(names, Recipe("float", trainable=not frozen))
        adapter = Control()
        adapter.quantize_before_shard = adapter.quantize_after_shard = self.quantize
        setup = Setup(adapter, recipe, Process(dist.get_rank()), Sharding(fsdp, order), RANKS)
        setup = scenarios.apply(names, setup)
        build = setup.model.build
        setup = replace(setup, model=replace(setup.model, build=lambda: self.watched(build())))
        building.load_on_rank0(setup)
        self.subject = building.sharded(setup)
        self.model, self.source = self.subject.model, setup.source
        self.calls.clear()
        if "mixed_dtypes" not in names:  # FSDP refuses to run a unit that trains both
            self.subject.backward(0)
        self.units = [
            m for m in self.model.modules() if isinstance(m, FSDPModule | FullyShardedDataParallel)
        ]
        self.shards = [tensors.local(p).detach() for p in self.model.parameters()]

    def watched(self, model):
        def note(name, layer, inputs):
            x = inputs[0]
            self.calls.append((name, x.shape, x.dtype, torch.compiler.is_compiling()))

        self.layers = [n for n, m in model.named_modules() if isinstance(m, nn.Linear)]
        for name in self.layers:
            model.get_submodule(name).register_forward_pre_hook(partial(note, name))
        return model

    def quantize(self, model, recipe, calibrate):
        self.quantized_after_calls = len(self.calls)
        self.first_weight = float(tensors.local(next(model.parameters())).detach().sum())
        if self.frozen:
            native.quantize_(model, "int8")
        return model

    def dtypes(self):
        return {dtype for _, _, dtype, _ in self.calls}

    def head_rows(self):
        head = self.subject.parameters().get("head.weight")
        return set(everyones(len(tensors.local(head))))


def offloads(seen):
    if isinstance(seen.model, FSDPModule):  # on a CPU, only FSDP's own record can show it
        groups = [unit._get_fsdp_state()._fsdp_param_group for unit in seen.units]
        return all(p.offload_to_cpu for group in groups for p in group.fsdp_params)


def replicates(seen):
    sums = everyones(sum(float(shard.sum()) for shard in seen.shards))
    return sums[0] == sums[2] != sums[1] == sums[3]


def loads_from_rank0(seen):
    started = everyones(seen.first_weight)
    ended = float(next(iter(weights.read(seen.subject).values())).sum())
    return started[0] != started[1] and ended == pytest.approx(started[0])


def shards_within_a_pair(seen):
    pairs = everyones(float(seen.subject.parameters()["head.weight"].full_tensor().detach().sum()))
    return pairs[0] == pairs[1] != pairs[2] == pairs[3]


def stays_gathered(seen):
    calls = len(seen.calls)
    seen.subject.output(seen.source, 1)
    del seen.calls[calls:]  # other cases count them
    stays = not any(isinstance(p, DTensor) for p in seen.units[1].parameters())
    free_root(seen.model)
    return stays


EFFECTS = {
    "same_data": lambda s: len(set(everyones(float(s.subject.input(s.source, 0).sum())))) == 1,
    "single_unit": lambda s: len(s.units) == 1,
    "odd_dims": lambda s: all(shape[-1] % 16 for _, shape, _, _ in s.calls),
    "uneven": lambda s: len(s.head_rows()) > 1,
    "empty_shard": lambda s: 0 in s.head_rows(),
    "warm": lambda s: s.quantized_after_calls > 0,
    "mixed_bf16": lambda s: s.dtypes() == {torch.bfloat16},
    "mixed_fp16": lambda s: s.dtypes() == {torch.float16},
    "mixed_dtypes": lambda s: {p.dtype for p in s.shards} == {torch.bfloat16, torch.float32},
    "tied": lambda s: weights.structure(s.subject)[1] == [["embed.weight", "head.weight"]],
    "moe": lambda s: everyones(min(c[1][0] for c in s.calls) == 0) == [False, True, False, False],
    "transformer": lambda s: sum(name.endswith("qkv") for name, *_ in s.calls) == 2,
    "rank0_load": loads_from_rank0,
    "cpu_offload": offloads,
    "recompute": lambda s: len(s.calls) > len(s.layers),
    "compile": lambda s: any(compiling for *_, compiling in s.calls),
    "flat_params": lambda s: all(n.endswith("_flat_param") for n in s.subject.parameters()),
    "hsdp": replicates,
    "sub_mesh": shards_within_a_pair,
    "no_reshard": stays_gathered,
    "ignored": lambda s: not isinstance(s.subject.parameters()["head.base.weight"], DTensor),
    "shardable": lambda s: all(type(p) is torch.Tensor for p in s.shards) and layers_of(s.model),
    "tensor_parallel": lambda s: [c[1][-1] for c in s.calls if c[0] == "down"] == [128],
}
RUNS = [
    *((name, "fsdp2") for name in EFFECTS if name != "flat_params"),
    *((name, "fsdp1") for name in ("flat_params", "hsdp", "mixed_bf16", "recompute")),
    ("mixed_bf16+recompute+tied", "fsdp2"),
    # With no blocks to wrap, these must not be silently dropped.
    ("recompute+single_unit", "fsdp2"),
    ("compile+odd_dims", "fsdp2"),
]


@cache
def seen_in_base(fsdp, frozen):
    return Seen([], fsdp, frozen)


def takes_effect(combination, fsdp, folder):
    names = combination.split("+")
    frozen = "shardable" in names or "ignored" in names
    changed, base = Seen(names, fsdp, frozen), seen_in_base(fsdp, frozen)
    for name in names:
        assert EFFECTS[name](changed), f"{name} has no effect"
        assert not EFFECTS[name](base), f"base shows {name}'s effect too"


def rank_cases(world):
    return {" ".join(each): partial(takes_effect, *each) for each in RUNS}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return on_ranks.run([__name__], [RANKS], tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", rank_cases(RANKS))
def test_a_scenario_takes_effect(check, case):
    check(__name__, RANKS, case)


def test_every_scenario_has_an_effect_to_show():
    elsewhere = {*accelerate_scenario.SCENARIOS, "diffusers"}  # test_accelerate.py
    elsewhere |= {"inductor"}  # below
    elsewhere |= {"cuda_copies"}  # known_cells.csv
    assert {*EFFECTS, "base", *elsewhere} == set(scenarios.SCENARIOS)


@pytest.mark.slow
def test_inductor_writes_kernels_and_the_cells_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    cells = run(tmp_path, "native/int8/fsdp2/before/inductor/w2/backward", "--timeout", 600)
    assert [cell.status for cell in cells.values()] == ["pass"], cells
    assert any((tmp_path / "kernels").rglob("*.cpp"))
