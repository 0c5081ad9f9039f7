"""The gate on real runs of `pr`: it passes a fix, and fails each way of getting that fix wrong."""

from functools import cache

import pytest

from product import ROOT, cells_in, run

pytestmark = pytest.mark.slow
BASE = "torchao/int8_weight_only/fsdp2/before/base/w2"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(adapter):
        folder = tmp_path_factory.mktemp("pr")
        chosen = ["--recipe=int8_weight_only", "--recipe=int8_per_group", "--backend=torchao"]
        if adapter:
            chosen.append(f"--adapter={ROOT}/tests/planted_int8.py:{adapter}")
        run(folder, "--profile=pr", *chosen)
        return folder

    return of


@pytest.mark.parametrize(
    ("adapter", "says"),
    [
        ("DoesNotPad", "torchao/int8_weight_only/fsdp2/before/uneven/w3/forward"),
        ("GathersFloats", "Figures that got worse"),
        ("CannotSliceBlocks", "pass -> error: torchao/int8_per_group/op/slice"),
    ],
)
def test_a_planted_fault_fails(cli, results, adapter, says):
    assert says in cli("gate", results("Shards"), results(adapter), code=1)


def test_the_fix_passes_and_undoing_it_fails(cli, results):
    assert f"error -> pass: {BASE}/forward" in cli("gate", results(""), results("Shards"))
    cli("gate", results("Shards"), results(""), code=1)


def test_what_is_still_missing_is_listed_though_a_forward_runs(results):
    cells = cells_in(results("Shards"))
    assert (cells[f"{BASE}/forward"].status, cells[f"{BASE}/state_dict"].status) == (
        "pass",
        "error",
    )
    missing = cells["torchao/int8_weight_only/op/fsdp2_dispatch"].metrics["missing"]
    assert "_c10d_functional._wrap_tensor_autograd.default" in missing


def test_an_adapter_that_does_not_fit_is_neither_a_pass_nor_the_backends_fault(cli, results):
    printed = cli("gate", results("Shards"), results("Misfit"), code=2)
    assert "planted_int8.py:quantize_before_shard" in printed
    assert {cell.status for cell in cells_in(results("Misfit")).values()} == {"untested"}
