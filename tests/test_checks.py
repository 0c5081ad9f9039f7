"""Every check can fail: each broken adapter is caught by the check that owns its fault."""

import pytest

from product import HIDDEN, TOY, hidden, run, toy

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
    ("toy/chunk_is_wrong_then_raises/op/chunk", "must keep the bits", "detach"),
    ("toy/drops_a_copy/op/fsdp2_dispatch", "differs from the reference", "split"),
    ("toy/drops_its_scale/op/clone", "must keep the bits", "is_pinned"),
    (hidden("caches_its_scale", "resume"), "goes another way", "checkpoint"),
    (hidden("draws_unsaved_state", "resume"), "goes another way", "state_dict"),
    (hidden("draws_unsaved_state", "checkpoint"), "does not restore", "forward"),
    (hidden("draws_saved_state", "adapter_resume"), "goes another way", "resume"),
    (hidden("spoilt_by_eval", "training_loop"), "step 3 (SGD, accumulated, after a", "inference"),
    (hidden("stale_in_eval", "training_loop"), "eval mode differs after training", "inference"),
    (hidden("overwrites_a_gradient", "training_loop"), "under no-sync", "backward"),
    (hidden("stops_at_the_fifth_step", "training_loop"), "step 5", "optimizer"),
    (hidden("inflates_its_gradients", "training_loop"), "clipping sees another norm", "forward"),
    (hidden("mixes_up_its_blocks", "forward"), "differs from the reference", "state_dict"),
    (hidden("float_in_a_closure", "memory"), "saves no memory", "forward"),
    (hidden("float_in_a_global", "memory"), "saves no memory", "forward"),
    (hidden("keeps_float_moments", "memory"), "saves no memory", "resume"),
    (hidden("scrambles", "forward"), "unrelated to the float model", "memory"),
    (hidden("mirrors_its_gradient", "backward"), "unrelated to the float layer", "forward"),
    (hidden("off_under_a_policy", "forward", "mixed_bf16"), "differs from the ref", "memory"),
    ("hidden/packs_carelessly/op/copy_", "leaves the scales behind", "is_pinned"),
]
SOUND = (
    "toy/sound/fsdp2/after",
    "toy/sound/fsdp2/before/base/w2/memory",
    "toy/sound/fsdp2/before/base/w2/forward",
    "toy/sound/op",
    "toy/wraps_soundly/op/fsdp2_dispatch",
    "toy/sound_frozen/fsdp1/before/base",
    "hidden/sound/fsdp2/before/base",
    "hidden/packs/op/copy_",
    hidden("sound", "forward", "mixed_bf16"),
    hidden("sound", "backward", "mixed_bf16"),
    hidden("one_bit", "forward"),
)
PLATFORM = "toy/{}/fsdp1/before/tensor_parallel/w4/backward"
OTHERS = (
    "toy/lacks_ops/op/fsdp2_dispatch",
    "toy/lacks_hooks/op/fsdp2_dispatch",
    toy("own_scales", "backward"),
    toy("own_scales", setup="fsdp1/before/base"),
    toy("own_scales", "state_dict", "fsdp2/before/recompute"),
    hidden("head_only", "forward"),
    hidden("passes_no_gradient", "backward"),
    hidden("float_in_a_closure", "memory", "odd_dims"),
    hidden("skips_odd_shapes", "forward", "odd_dims"),
    hidden("cannot_load", "checkpoint"),
    hidden("cannot_load_shards", "checkpoint"),
    PLATFORM.format("off_where_the_platform_is_wrong"),
    PLATFORM.format("has_only_torchs_fault"),
)


def beside(cell_id, check):
    return f"{cell_id.rpartition('/')[0]}/{check}"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def cells(out):
    wanted = [i for cell_id, _, spared in FAULTS for i in (cell_id, beside(cell_id, spared))]
    return run(out, *wanted, *OTHERS, *SOUND, *TOY, *HIDDEN, "--jobs", 2)


@pytest.mark.parametrize(("cell_id", "says", "spared"), FAULTS)
def test_a_fault_is_caught_by_its_own_check(cells, cell_id, says, spared):
    assert cells[cell_id].status == "wrong", cells[cell_id]
    assert says in cells[cell_id].message
    assert cells[beside(cell_id, spared)].status == "pass"


def test_the_sound_adapter_passes_everything(cells):
    sound = [cell for cell in cells.values() if cell.id.startswith(SOUND)]
    assert len(sound) == 10 + 2 + 22 + 1 + 2 * 11 + 4
    assert [cell for cell in sound if cell.status != "pass"] == []


def test_wrong_names_the_rank_the_error_and_the_tolerance(cells):
    cell = cells[toy("input_gradient", "backward")]
    assert (cell.rank, cell.tolerance) == (1, 1e-4)
    assert cell.metrics["error"] == pytest.approx(1e-3, rel=0.05)


def test_backward_does_not_pass_where_the_reference_has_no_gradient_either(cells):
    cell = cells[hidden("passes_no_gradient", "backward")]
    assert (cell.status, cell.stage) == ("unsupported", "reference")
    assert "blocks.0.up.base passes no gradient to its input" in cell.message


def test_cells_that_one_fault_turns_red_are_one_finding(cells):
    red = [cell for cell in cells.values() if cell.recipe == "own_scales" and cell.finding]
    assert len(red) == 4  # both generations, three checks and two scenarios
    assert len({cell.finding for cell in red}) == 1
    assert {cell.cause for cell in red} == {"the ranks disagree on a shared input"}
    assert cells[toy("own_scales")].finding != cells[toy("dropped")].finding


def test_a_maintainer_gets_every_missing_op_at_once(cells):
    cell = cells["toy/lacks_ops/op/fsdp2_dispatch"]
    assert cell.status == "error"
    assert cell.metrics["missing"] == ["aten.as_strided.default", "aten.split.Tensor"]
    assert "aten.new_zeros.default" in cell.metrics["needed"]
    missing = cells["toy/lacks_hooks/op/fsdp2_dispatch"].metrics["missing"]
    assert missing == ["add_safe_globals", "fsdp_post_all_gather", "fsdp_pre_all_gather"]


def test_memory_and_error_are_recorded_against_float(cells):
    metrics = cells[toy("sound", "memory")].metrics
    weights = 4 * (5 * 128 * 256 + 3 * 256 + 4 * 128)
    assert metrics["float_bytes_gathered"] == metrics["bytes_gathered"] == weights
    assert metrics["float_bytes_per_rank"] == pytest.approx(weights / 2, abs=256)
    assert cells[toy("sound")].metrics["quantization_error"] > 0.01


def test_an_unrelated_output_is_the_recipes_fault_and_a_coarse_one_is_not(cells):
    assert cells[hidden("scrambles", "forward")].stage == "reference"
    assert cells[hidden("one_bit", "forward")].metrics["quantization_error"] > 0.5


def test_a_pass_that_covers_little_of_the_model_says_so(cells, out, cli):
    assert cells[hidden("sound", "forward")].metrics["quantized_fraction"] > 0.99
    assert cells[hidden("head_only", "forward")].metrics["quantized_fraction"] == 0.2
    said = "only 20% of the model is quantized"
    assert said in cli("explain", "hidden/head_only", "--results", out)
    assert said not in cli("explain", "hidden/sound", "--results", out)
    assert said in (out / "index.html").read_text()


def test_a_library_that_skips_a_shape_refuses_and_is_not_wrong(cells):
    cell = cells[hidden("skips_odd_shapes", "forward", "odd_dims")]
    assert (cell.status, cell.metrics["quantized_fraction"]) == ("unsupported", 0)


def test_memory_cannot_tell_in_a_model_smaller_than_its_allowance(cells):
    assert cells[hidden("float_in_a_closure", "memory", "odd_dims")].status == "untested"


@pytest.mark.parametrize(
    ("recipe", "says"),
    [("cannot_load", "it fails too"), ("cannot_load_shards", "the same check runs with no error")],
)
def test_what_happens_without_fsdp_is_observed(cells, out, cli, recipe, says):
    cell = hidden(recipe, "checkpoint")
    assert (cells[cell].status, cells[cell].stage) == ("error", "checkpoint")
    assert f"without FSDP: {says}" in cli("explain", cell, "--results", out)


def test_a_red_control_neither_hides_a_fault_nor_lends_its_own(cells):
    own = cells[PLATFORM.format("off_where_the_platform_is_wrong")]
    assert own.status == "wrong"
    assert "trainable" not in own.message
    assert cells[PLATFORM.format("has_only_torchs_fault")].status == "untested"
