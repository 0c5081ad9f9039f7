"""Every check can fail: each broken adapter is caught by the check that owns its fault."""

import pytest

from product import TOY, run, toy

# The cell that owns the fault; what it must say; a check that the fault must leave alone.
FAULTS = [
    (toy("dropped"), "not quantized", "memory"),
    (toy("never_quantizes"), "not quantized", "backward"),
    (toy("own_scales"), "ranks disagree", "memory"),
    (toy("slightly_off"), "off by 0.001", "state_dict"),
    (toy("slightly_off", setup="fsdp1/before/base"), "off by 0.001", "state_dict"),
    (toy("not_finite"), "NaN or Inf", "state_dict"),
    (toy("third_call", "inference"), "call 3", "forward"),
    (toy("gradient_on_one_rank", "backward"), "a gradient differs", "forward"),
    (toy("gradient_on_one_rank", "backward", "fsdp1/before/base"), "a gradient differs", "forward"),
    (toy("gradient_on_one_rank", "backward", "fsdp1/before/flat_params"), "gradient", "forward"),
    (toy("input_gradient", "backward"), "input's gradient", "forward"),
    (toy("freezes_a_bias", "backward"), "not trainable", "forward"),
    (toy("stale_after_a_step", "optimizer"), "step 2 (SGD)", "backward"),
    (toy("skips_adamw", "optimizer"), "step 3 (AdamW)", "backward"),
    (toy("freezes_a_bias", "optimizer"), "does not train as a whole", "forward"),
    (toy("frozen_weight_drifts", "optimizer"), "frozen weight changed", "backward"),
    (toy("breaks_the_tie", "optimizer", "fsdp2/before/tied"), "a tie is broken", "forward"),
    (toy("weight_as_buffer", "memory"), "more than its share", "forward"),
    (toy("gathers_a_weight", "memory", "fsdp2/after/base"), "2 copies of head.weight", "forward"),
    (toy("saves_nothing", "memory"), "saves no memory", "forward"),
    (toy("caches_a_copy", "memory"), "more than its share", "forward"),
    (toy("omits_scales", "state_dict"), "lacks entries", "forward"),
    (toy("alters_the_state_dict", "state_dict"), "other values", "forward"),
    (toy("never_saves_scales", "checkpoint"), "does not restore", "state_dict"),
    (toy("bound_to_its_world_size", "reshard"), "on 4 ranks", "checkpoint"),
    ("toy/split_flips_a_bit/op/split", "must keep the bits", "clone"),
    ("toy/to_dequantizes/op/to", "drops the quantized type", "split"),
]
SOUND = (
    "toy/sound/fsdp2",
    "toy/sound/fsdp1/before",
    "toy/sound/op",
    "toy/sound_frozen/fsdp2/before",
)


def beside(cell_id, check):
    return f"{cell_id.rpartition('/')[0]}/{check}"


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    wanted = [i for cell_id, _, spared in FAULTS for i in (cell_id, beside(cell_id, spared))]
    extra = ["toy/lacks_ops/op/fsdp2_dispatch", toy("own_scales", "backward")]
    return run(tmp_path_factory.mktemp("faults"), *wanted, *extra, *SOUND, *TOY)


@pytest.mark.parametrize(("cell_id", "says", "spared"), FAULTS)
def test_a_fault_is_caught_by_its_own_check(cells, cell_id, says, spared):
    assert cells[cell_id].status == "wrong", cells[cell_id]
    assert says in cells[cell_id].message
    assert cells[beside(cell_id, spared)].status == "pass"


def test_the_sound_adapter_passes_everything(cells):
    sound = [cell for cell in cells.values() if cell.id.startswith(SOUND)]
    assert len(sound) == 4 * 8 + 22
    assert [cell for cell in sound if cell.status != "pass"] == []


def test_wrong_names_the_rank_the_error_and_the_tolerance(cells):
    cell = cells[toy("input_gradient", "backward")]
    assert (cell.rank, cell.tolerance) == (1, 1e-4)
    assert cell.metrics["error"] == pytest.approx(1e-3, rel=0.05)


def test_cells_that_one_fault_turns_red_are_one_finding(cells):
    assert cells[toy("own_scales", "backward")].finding == cells[toy("own_scales")].finding
    assert cells[toy("own_scales")].finding != cells[toy("dropped")].finding


def test_a_maintainer_gets_every_missing_op_at_once(cells):
    cell = cells["toy/lacks_ops/op/fsdp2_dispatch"]
    assert cell.status == "error"
    assert cell.metrics["missing"] == ["aten.as_strided.default", "aten.split.Tensor"]
    assert "aten.new_zeros.default" in cell.metrics["needed"]


def test_memory_and_error_are_recorded_against_float(cells):
    metrics = cells[toy("sound", "memory")].metrics
    weights = 4 * (5 * 128 * 256 + 3 * 256 + 4 * 128)
    assert metrics["float_bytes_gathered"] == metrics["bytes_gathered"] == weights
    assert metrics["float_bytes_per_rank"] == pytest.approx(weights / 2, abs=64)
    assert cells[toy("sound")].metrics["quantization_error"] > 0.01
