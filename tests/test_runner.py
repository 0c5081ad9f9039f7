"""A raise, a crash or a hang gets its status, its rank and its stage, under every launcher."""

import random
from pathlib import Path

import pytest

from product import TOY, TOYS, cells_in, program, run, statuses, toy
from qfsdp_matrix.runner.run_config import deal_gpus

MIXED = "fsdp2/after/mixed_bf16"
LOUD = [
    (toy("raises"), "error", "forward", 1, "ValueError: <b>boom</b>"),
    (toy("raises_without_fsdp"), "error", "reference", 0, "boom"),
    (toy("raises_without_fsdp", setup=MIXED), "error", "quantize", 0, "boom"),
    (toy("needs_the_real_policy", setup=MIXED), "untested", "forward", 0, "no mixed-precision"),
    (
        toy("raises_in_backward_under_the_real_policy", "backward", "fsdp2/before/mixed_bf16"),
        *("error", "backward", 0, "boom"),
    ),
    (toy("raises_in_eval", "inference"), "error", "inference", 1, "boom"),
    (toy("raises_in_eval", "backward"), "pass", None, None, ""),
    (toy("segfaults"), "crash", "quantize", 1, "SIGSEGV"),
    (toy("exits"), "crash", "forward", 0, "exited with 3"),
    (toy("hangs"), "hang", "quantize", 1, "no progress for 6 s"),
    (toy("hangs", "backward"), "hang", "quantize", 1, "no progress for 6 s"),
    (toy("refuses"), "unsupported", "quantize", 0, "not under FSDP"),
    (toy("returns_nothing"), "error", "reference", 0, "must return the model"),
    (toy("runs_out_of_memory"), "untested", "reference", 0, "out of memory"),
    (toy("sends_float8"), "untested", "quantize", 0, "gloo cannot carry torch.float8_e4m3fn"),
    (toy("needs_a_package"), "untested", None, None, "no-such-distribution is not installed"),
    (toy("sound", setup="fsdp1/before/rank0_load"), "untested", "shard", 0, "control fails"),
    (toy("patches_torch"), "wrong", "forward", 0, "differs from the reference"),
    (toy("sound", "backward"), "pass", None, None, ""),
]
IDS = [row[0] for row in LOUD]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("loud")


@pytest.fixture(scope="module")
def forked(out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGNAME", "adalove")
        return run(out, *IDS, *TOY, "--timeout", 6)


@pytest.mark.parametrize(("cell_id", "status", "stage", "rank", "says"), LOUD)
def test_the_root_cause_is_reported(forked, cell_id, status, stage, rank, says):
    cell = forked[cell_id]
    assert (cell.status, cell.stage, cell.rank) == (status, stage, rank), cell
    assert says in cell.message


@pytest.mark.parametrize("recipe", ["segfaults", "hangs"])
def test_a_dead_or_stuck_rank_leaves_its_stack(forked, recipe):
    assert f"in {recipe}" in forked[toy(recipe)].traceback


def test_only_the_selected_cells_are_reported(forked):
    assert list(forked) == IDS


def test_results_name_no_folder_or_user(forked, out):
    text = (out / "results.json").read_text()
    assert "boom" in text
    for private in (f"{Path.home()}/", str(TOYS.parent), "secret", "adalove", "site-packages"):
        assert private not in text
    assert "denied to <private>" in text


def test_the_pool_runs_cases_and_bills_each_check_for_itself(cli, commands, tmp_path):
    cells = toy("sound"), toy("sound", "backward"), toy("sound", setup="fsdp1/before/base")
    cli("run", *cells, *TOY, "--launcher=pool", "--device=cpu", "--jobs=1", "--out", tmp_path)
    assert commands[:6] == ["prepare", "prepare", "join", "run", "run", "leave"]
    assert [(c.status, c.seconds) for c in cells_in(tmp_path).values()] == [("pass", 11)] * 3


@pytest.mark.slow
def test_the_pool_in_shuffled_order_agrees_with_fork(forked, tmp_path):
    shuffled = IDS[:-2]
    random.Random(0).shuffle(shuffled)
    # The last two stay in order: a rank that kept the patch would fail the sound recipe.
    arguments = *TOY, "--timeout", 6, "--launcher", "pool"
    pooled = statuses(run(tmp_path, *shuffled, *IDS[-2:], *arguments))
    assert pooled == {cell_id: forked[cell_id].status for cell_id in (*shuffled, *IDS[-2:])}


@pytest.mark.parametrize(
    "sample", [[toy("sound", "backward")], pytest.param([toy("refuses")], marks=pytest.mark.slow)]
)
def test_spawn_agrees_with_fork(forked, tmp_path, sample):
    spawned = run(tmp_path, *sample, *TOY, "--launcher", "spawn")
    assert {i: (c.status, c.finding) for i, c in spawned.items()} == {
        i: (forked[i].status, forked[i].finding) for i in sample
    }


@pytest.mark.slow
def test_a_missing_or_broken_backend_affects_only_its_own_cells(tmp_path):
    adapters = [w for name in ("Unimportable", "Absent") for w in ("--adapter", f"{TOYS}:{name}")]
    cells = run(tmp_path, "*/sound/fsdp2/*/forward", *adapters, *TOY).values()
    assert {(cell.backend, cell.status, cell.stage) for cell in cells} == {
        ("unimportable", "error", "import"),
        ("absent", "untested", None),
        ("toy", "pass", None),
    }


def test_a_fault_of_ours_is_a_harness_error_and_exits_1(tmp_path):
    adapter = tmp_path / "sabotage.py"
    adapter.write_text(
        "from qfsdp_adapters.control import Control\n"
        "class Sabotage(Control):\n"
        "    name = 'sabotage'\n"
        "    def preload(self, device):\n"
        "        from qfsdp_cases.kit.verdict import Verdict\n"
        "        del Verdict.compare\n"
    )
    cell = "sabotage/float/fsdp2/before/base/w2/forward"
    done = program("run", cell, "--adapter", f"{adapter}:Sabotage", "--out", tmp_path, code=1)
    assert "1 harness_error" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("gpus", "jobs", "launches", "dealt"),
    [
        ("01234567", 8, [1, 2, 4], ["0123", "4567"]),
        ("01234567", 3, [2], ["01", "23", "45"]),
        ("357", 4, [2, 4], ["35"]),
        ("0", 4, [2], ["0"]),
    ],
)
def test_no_two_workers_share_a_gpu(gpus, jobs, launches, dealt):
    assert ["".join(own) for own in deal_gpus(list(gpus), jobs, launches)] == dealt
