"""Real backends give the outcomes that plain scripts have shown. `nox -s profile` has the rest."""

import copy
import csv
from pathlib import Path

import pytest
import torch

from product import ROOT, cells_in, recorded, run
from qfsdp_adapters.bitsandbytes import Bitsandbytes
from qfsdp_cases.kit import models
from qfsdp_cases.kit.verdict import distance
from qfsdp_cases.scenarios import SCENARIOS
from qfsdp_cases.stacks import accelerate_scenario

KNOWN = list(csv.DictReader(Path(__file__).with_name("data").joinpath("known_cells.csv").open()))


ELSEWHERE = {"base", "flat_params", "shardable", "inductor", "cuda_copies"}
ELSEWHERE |= {*accelerate_scenario.SCENARIOS, "diffusers"}
# One check in each further scenario; the whole of them is the full profile's job.
FURTHER = [
    f"{recipe}/fsdp2/{SCENARIOS[scenario].only_order or 'after'}/{scenario}/w*/backward"
    for scenario in SCENARIOS
    if scenario not in ELSEWHERE
    for recipe in ("control/float_lora", "native/fp8")
]
OURS = [
    "control/*/base/w2/memory",
    "control/float/fsdp1/before/base/w2/resume",
    "native/int8/fsdp1/before/base/w2/backward",
    "native/int8/fsdp2/before/base/w2/checkpoint",
    "native/fp8_training/fsdp2/after/base",
    "native/int8/op",
    "native/int8/fsdp2/before/tied+mixed_bf16+recompute/w2/optimizer",
]
SHARDABLE = [
    "bitsandbytes/int8/fsdp1/before/shardable/w2/optimizer",
    "bitsandbytes/int8/fsdp1/before/shardable/w2/checkpoint",
    "bitsandbytes/nf4_double_quant/fsdp2/before/shardable/w2/resume",
    "torchao/int8_weight_only/fsdp2/before/shardable/w2/state_dict",
    "modelopt/int4_compressed/fsdp2/before/shardable/w2/memory",
    "hqq/int4/fsdp2/before/shardable/w2/state_dict",
]
# It quantizes gradients, in blocks whose input is used both inside and outside them.
SENSITIVE = [f"torchao/float8_training/fsdp{n}/before/transformer/w2/backward" for n in (1, 2)]
# The native tensor's form for FSDP1 is a plain parameter already.
IDLE = "native/int8/fsdp1/before/shardable/w2/forward"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    run(folder, *OURS, *(row["id"] for row in KNOWN), *SHARDABLE, *SENSITIVE, IDLE)
    return folder


@pytest.mark.parametrize("row", KNOWN, ids=lambda row: row["id"])
def test_known_cell(out, row):
    cell = cells_in(out)[row["id"]]
    assert cell.status == row["status"], cell
    assert cell.stage == (row["stage"] or cell.stage)
    assert row["message_has"] in cell.message


@pytest.mark.slow
def test_the_control_and_the_native_tensor_pass_in_each_scenario(tmp_path):
    cells = run(tmp_path, *FURTHER).values()
    assert {cell.scenario for cell in cells} == SCENARIOS.keys() - ELSEWHERE
    assert [cell for cell in cells if cell.status != "pass"] == []


def test_the_control_and_the_native_tensor_pass(out):
    cells = [cell for cell in cells_in(out).values() if cell.backend in ("control", "native")]
    assert len(cells) > 40
    for cell in cells:
        refusable = (cell.backend, cell.fsdp) == ("native", "fsdp1")
        assert cell.status == "pass" or (refusable and cell.status == "unsupported"), cell


@pytest.mark.parametrize("cell", SENSITIVE)
def test_the_order_of_a_sum_is_not_blamed_on_a_backend(out, cell):
    assert cells_in(out)[cell].status == "pass"


def test_shardable_cures_what_is_red_in_base(out):
    baseline = {cell.id: cell for cell in recorded("full.json").cells}
    cells = [c for c in cells_in(out).values() if c.scenario == "shardable" and c.id != IDLE]
    assert [cell.status for cell in cells] == ["pass"] * len(SHARDABLE), cells
    assert "pass" not in {baseline[c.id.replace("shardable", "base")].status for c in cells}


def test_shardable_with_nothing_to_do_is_no_pass(out):
    cell = cells_in(out)[IDLE]
    assert (cell.status, "nothing to do" in cell.message) == ("unsupported", True), cell


def test_the_control_gathers_as_much_as_float_in_either_order(out):
    cells = [c for c in cells_in(out).values() if (c.backend, c.check) == ("control", "memory")]
    assert len(cells) == 8
    for cell in cells:
        assert cell.metrics["bytes_gathered"] == cell.metrics["float_bytes_gathered"] > 0, cell


def test_these_cells_agree_with_the_recorded_baseline(out):
    baseline, cells = cells_in(ROOT / "reports/baseline.json"), cells_in(out)
    both = baseline.keys() & cells.keys()
    assert len(both) > 50
    assert {i: cells[i].status for i in both} == {i: baseline[i].status for i in both}


@pytest.mark.parametrize("name", ["nf4", "nf4_double_quant", "qlora", "int8"])
def test_bitsandbytes_calls_for_a_sharded_model_are_right_on_one_that_is_not(name):
    """So that FSDP is to blame where they fail."""
    adapter = Bitsandbytes()
    [recipe] = [recipe for recipe in adapter.recipes if recipe.name == name]
    dtype = getattr(torch, recipe.dtype)
    floats = models.BASE.build().to(dtype).requires_grad_(False)
    batch = models.BASE.sample(torch.Generator().manual_seed(0), 0).to(dtype)
    before = adapter.quantize_before_shard(copy.deepcopy(floats), recipe, None)(batch)
    after = adapter.quantize_after_shard(copy.deepcopy(floats), recipe, None)(batch)
    assert distance(after, before) < 1e-5 < 1e-3 < distance(after, floats(batch))
