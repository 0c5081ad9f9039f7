"""The way through transformers, peft and accelerate, and torch's own refusal of two dtypes."""

from types import SimpleNamespace

import pytest
from torch import nn

from product import ROOT, cells_in, run, statuses
from qfsdp_cases.kit.setups import HarnessFault
from qfsdp_cases.stacks.accelerate_scenario import framework
from qfsdp_matrix.results import files

QLORA = "bitsandbytes/qlora/fsdp2/before"
EXPERTS = "bitsandbytes/nf4_experts/fsdp2/before/fused_experts+shardable+trainer"
TWO_DTYPES = "bitsandbytes/qlora/fsdp1/before/mixed_dtypes/w2/forward"
EXPECTED = {
    f"{QLORA}/accelerate/w2/state_dict": "wrong",
    f"{QLORA}/accelerate+shardable/w2/memory": "pass",
    "bitsandbytes/nf4/fsdp2/before/accelerate/w2/memory": "wrong",
    f"{QLORA}/shardable+trainer/w2/export": "pass",
    TWO_DTYPES: "error",
    "bitsandbytes/nf4/fsdp2/before/diffusers/w2/state_dict": "wrong",
    "transformers/fp8/fsdp2/before/mixed_bf16/w2/forward": "wrong",
    "transformers/fp8/fsdp2/before/mixed_bf16+shardable/w2/forward": "pass",
}
# tests/shardable has quicker tests of most of what passes here.
FURTHER = {
    f"{QLORA}/accelerate+shardable/w2/checkpoint": "pass",
    f"{QLORA}/accelerate+prequantized/w2/state_dict": "wrong",
    "bitsandbytes/nf4/fsdp2/before/accelerate+dora+shardable/w2/backward": "pass",
    f"{QLORA}/accelerate/w2/export": "error",
    f"{QLORA}/shardable+trainer/w2/adapter_resume": "pass",
    "bitsandbytes/qlora/fsdp1/before/trainer/w2/backward": "pass",
    f"{EXPERTS}/w2/forward": "pass",
    "bitsandbytes/nf4/fsdp1/before/diffusers+shardable/w2/backward": "pass",
    "transformers/fp8/fsdp2/before/mixed_bf16+trainer/w2/forward": "wrong",
    "transformers/fp8/fsdp2/before/mixed_bf16+shardable+trainer/w2/export": "pass",
    f"{EXPERTS}/w2/export": "pass",
    "compressed_tensors/w4a16/fsdp2/before/trainer/w2/forward": "error",
    "compressed_tensors/w8a8/fsdp1/before/shardable+trainer/w2/export": "pass",
    "compressed_tensors/w4a16/fsdp2/before/fused_experts+shardable+trainer/w2/memory": "pass",
    "transformers/mxfp4/fsdp2/before/trainer/w2/memory": "wrong",
    "transformers/mxfp4/fsdp2/before/mixed_bf16+shardable+trainer/w2/backward": "pass",
    "diffusers/gguf_q8_0/fsdp2/before/diffusers+shardable/w2/forward": "pass",
    "diffusers/layerwise_fp8/fsdp2/before/diffusers/w2/resume": "wrong",
    "control/float_lora/fsdp1/before/accelerate+dora/w2/forward": "error",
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
    wan = cells["bitsandbytes/nf4/fsdp2/before/diffusers/w2/state_dict"]
    assert "condition_embedder.time_proj.weight.absmax" in wan.message
    recorded, every = cells_in(ROOT / "reports/full.json"), EXPECTED | FURTHER
    assert {cell_id: recorded[cell_id].status for cell_id in every} == every


@pytest.mark.slow
def test_the_outcomes_of_further_scenarios_and_checks(tmp_path):
    cells = run(tmp_path, *FURTHER)
    assert statuses(cells) == FURTHER
    assert cells[f"{EXPERTS}/w2/forward"].metrics["quantized_fraction"] > 0.8  # 0.33 without them


EXPORTERS = """
import torch.distributed as dist
from safetensors.torch import save_file

from qfsdp_adapters.control import Control


class Whole(Control):
    name, gather = "whole", "full_tensor"

    def exporter(self, recipe):
        def export(model, folder):
            weight = model.lm_head.weight.detach()
            if dist.is_initialized():
                weight = getattr(weight, self.gather)()
            if not dist.is_initialized() or dist.get_rank() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                save_file({"head": weight.contiguous()}, folder / "model.safetensors")

        return export


class Shard(Whole):
    name, gather = "shard", "to_local"
"""


@pytest.mark.slow
def test_a_librarys_own_export_of_one_shard_is_wrong(tmp_path):
    (file := tmp_path / "exporters.py").write_text(EXPORTERS)
    cell = "{}/float/fsdp2/before/accelerate/w2/export".format
    adapters = "--adapter", f"{file}:Whole", "--adapter", f"{file}:Shard"
    cells = run(tmp_path / "out", cell("whole"), cell("shard"), *adapters)
    assert statuses(cells) == {cell("whole"): "pass", cell("shard"): "wrong"}
    assert "[128, 128], not" in cells[cell("shard")].message


def test_the_versions_and_the_workaround_are_recorded(out):
    results = files.load(out)
    assert {"transformers", "peft", "accelerate"} <= results.environment.packages.keys()
    for cell in results.cells:
        assert ("workaround" in cell.metrics) == bool(
            framework(cell.case.scenarios) or "diffusers" in cell.case.scenarios
        )


def test_two_float_dtypes_are_torchs_fault_and_have_a_cure(out, cli):
    printed = cli("explain", TWO_DTYPES, "--results", out)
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
    ("scenario", "says"),
    [
        ("prequantized", "accelerate+"),
        ("fused_experts", "+trainer"),
        ("accelerate+moe", "cannot combine"),
        ("accelerate+trainer", "cannot combine"),
        ("fused_experts+tied+trainer", "both set the model"),
    ],
)
def test_what_accelerate_does_not_combine_with_is_refused(cli, scenario, says):
    assert says in cli("list", "--scenario", scenario, code=2)


def test_export_and_the_experts_recipe_are_planned_only_where_they_apply(cli):
    cells = [cell_id.split("/") for cell_id in cli("list", "--profile", "full").split()]
    assert all(framework(cell[4].split("+")) for cell in cells if cell[-1] == "export")
    experts = [cell for cell in cells if cell[1] == "nf4_experts"]
    assert experts and all("fused_experts" in cell[-3] for cell in experts)


FORGETFUL = """
from qfsdp_adapters.control import Control

class Forgetful(Control):
    name = "forgetful"

    def quantize_before_shard(self, model, recipe, calibrate):
        model.norm.register_forward_hook(lambda layer, inputs, output: output * 1.01)
        return model
"""


@pytest.mark.slow
def test_export_fails_for_what_the_folder_does_not_hold(tmp_path):
    (tmp_path / "forgetful.py").write_text(FORGETFUL)
    case = "forgetful/float/fsdp2/before/trainer/w2"
    expected = {f"{case}/forward": "pass", f"{case}/export": "wrong"}
    cells = run(tmp_path, *expected, f"--adapter={tmp_path}/forgetful.py:Forgetful")
    assert statuses(cells) == expected
