"""The way through transformers, peft and accelerate, and torch's own refusal of two dtypes."""

from types import SimpleNamespace

import pytest
from torch import nn

from product import ROOT, cells_in, run, statuses
from qfsdp_cases.kit.setups import HarnessFault
from qfsdp_matrix.results import files

QLORA = "bitsandbytes/qlora/fsdp2/before"
EXPECTED = {
    f"{QLORA}/accelerate/w2/state_dict": "wrong",
    f"{QLORA}/accelerate+shardable/w2/checkpoint": "pass",
    f"{QLORA}/accelerate+shardable/w2/memory": "pass",
    f"{QLORA}/accelerate+prequantized/w2/state_dict": "wrong",
    "bitsandbytes/nf4/fsdp2/before/accelerate/w2/memory": "wrong",
    "bitsandbytes/nf4/fsdp2/before/accelerate+dora+shardable/w2/backward": "pass",
    "control/float_lora/fsdp1/before/accelerate+dora/w2/forward": "error",
    "bitsandbytes/qlora/fsdp1/before/mixed_dtypes/w2/forward": "error",
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("accelerate"), *EXPECTED)
    return folder


def test_the_outcomes_are_those_of_plain_scripts(out):
    cells = cells_in(out)
    assert statuses(cells) == EXPECTED
    assert "70 of 119 are missing" in cells[f"{QLORA}/accelerate/w2/state_dict"].message
    assert "not sharded" in cells["bitsandbytes/nf4/fsdp2/before/accelerate/w2/memory"].message
    recorded = cells_in(ROOT / "reports/full.json")
    assert {cell_id: recorded[cell_id].status for cell_id in EXPECTED} == EXPECTED


def test_the_versions_and_the_workaround_are_recorded(out):
    results = files.load(out)
    assert {"transformers", "peft", "accelerate"} <= results.environment.packages.keys()
    for cell in results.cells:
        assert ("workaround" in cell.metrics) == ("accelerate" in cell.scenario)


def test_two_float_dtypes_are_torchs_fault_and_have_a_cure(out, cli):
    printed = cli("explain", list(EXPECTED)[-1], "--results", out)
    for part in ("uniform dtype", "torch's: a float model fails", "instead:"):
        assert part in printed


def test_a_model_that_accelerate_did_not_shard_is_our_fault(monkeypatch):
    from qfsdp_cases.stacks import accelerated

    monkeypatch.setattr(
        accelerated, "dist", SimpleNamespace(get_rank=int, get_world_size=lambda: 2)
    )
    accelerator = SimpleNamespace(process_index=0, num_processes=2)
    with pytest.raises(HarnessFault, match="no fsdp2 blocks"):
        accelerated.prove_fsdp(nn.Linear(1, 1), accelerator, "fsdp2")
    accelerator.num_processes = 1
    with pytest.raises(HarnessFault, match="for 0 of 1"):
        accelerated.prove_fsdp(nn.Linear(1, 1), accelerator, "fsdp2")


@pytest.mark.parametrize(
    ("scenario", "says"), [("prequantized", "accelerate+"), ("accelerate+moe", "cannot combine")]
)
def test_what_accelerate_does_not_combine_with_is_refused(cli, scenario, says):
    assert says in cli("list", "--scenario", scenario, code=2)
