"""A cell's script, written afresh, agrees with the cell where this package is not installed."""

import os
import subprocess
import sys

import psutil
import pytest

from product import ROOT, TOY, cells_in, made_up, program, recorded, toy
from qfsdp_cases.repro.scripts import COMPARED
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import LOUD, RED
from recorded_code import disagreement, hides_this_package, passing_sample, run_script

NF4 = "bitsandbytes/nf4/fsdp2/before/base/w2"
RAISES = "bitsandbytes/nf4/fsdp1/before/base/w2/forward"
NO_ERROR = "expected: no error, crash or hang"


@pytest.fixture(scope="module")
def cells():
    return {cell.id: cell for cell in recorded("full.json").cells}


@pytest.fixture(scope="module")
def script(cells):
    matrix = Matrix(Selection())
    return lambda cell_id: matrix.script(*ids.parse(cell_id), cells.get(cell_id))


def test_the_scripts_environment_lacks_this_package():
    assert hides_this_package()


@pytest.mark.parametrize(
    "cell_id",
    [
        RAISES,
        f"{NF4}/checkpoint",
        "bitsandbytes/nf4/op/split",
        "native/int8/fsdp2/before/base/w2/state_dict",
        "control/float_lora/fsdp2/before/mixed_bf16/w2/backward",
    ],
)
def test_a_script_agrees_with_its_recorded_cell(script, cells, cell_id):
    done = run_script(script(cell_id), cell_id)
    assert disagreement(cells[cell_id], done) == ""
    assert "torch 2." in done.stdout
    assert "expected: " in done.stdout
    other = cells[cell_id].model_copy(update={"status": "wrong", "message": "another cause: no"})
    assert disagreement(other, done)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell_id",
    [
        "torchao/int8_training/fsdp2/before/mixed_fp16/w2/training_loop",
        "modelopt/fp8_compressed/fsdp2/after/mixed_bf16/w2/inference",
    ],
)
def test_a_script_cannot_tell_where_only_the_imitation_of_a_policy_fails(script, cells, cell_id):
    done = run_script(script(cell_id), cell_id)
    assert (cells[cell_id].status, done.returncode) == ("untested", 125), done.stdout
    assert cells[cell_id].message.partition(": ")[0] in done.stdout


def test_every_findings_script_is_short_where_promised_and_passes_ruff(script, tmp_path):
    run = recorded("full.json")
    red = [f.example for f in findings(run) if f.example.status in RED]
    for cell in (*red, *passing_sample(run)):
        text = script(cell.id)
        (tmp_path / f"{cell.id.replace('/', '-')}.py").write_text(text)
        if cell.scenario in ("base", None) and cell.status in LOUD:
            assert text.count("\n") <= 80, cell.id
        elif cell.scenario == "base" and cell.check in COMPARED:
            assert text.count("\n") <= 160, cell.id
        if cell.backend != "native" and "shardable" not in cell.case.scenarios:
            assert "qfsdp" not in text, cell.id
    for command in (["check"], ["format", "--diff"]):
        options = "--no-cache", "--config", ROOT / "pyproject.toml", tmp_path
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, *options], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr


@pytest.mark.parametrize(
    "cell_id",
    [
        f"{NF4}/state_dict",
        "modelopt/int4_compressed/fsdp1/after/base/w2/forward",
        "torchao/float8_all_gather/fsdp2/before/base/w2/state_dict",
        "torchao/nf4/op/view",
        "torchao/int8_dynamic/op/fsdp2_dispatch",
    ],
)
def test_a_short_script_has_nothing_of_other_cells(script, cell_id):
    others = {"bitsandbytes", "modelopt", "torchao"} - {cell_id.partition("/")[0]}
    text = script(cell_id)
    assert not any(name in text for name in (*others, "ColwiseParallel", "MixedPrecision"))


def test_a_script_compares_no_numbers_only_where_the_cell_is_known_to_raise(
    cli, tmp_path, monkeypatch
):
    assert NO_ERROR in cli("repro", RAISES)
    assert "def verify(" in cli("repro", RAISES, "--whole")
    for status in ("pass", "wrong"):
        mine = made_up(tmp_path / "mine.json", {RAISES: status})
        assert NO_ERROR not in cli("repro", RAISES, "--results", mine)
    monkeypatch.setattr("qfsdp_matrix.commands.recorded_runs.against_installed", lambda _: "other")
    assert NO_ERROR not in cli("repro", RAISES)


def test_an_op_that_the_template_does_not_try_gets_the_whole_check(cells):
    cell = cells["torchao/int8_dynamic/op/fsdp2_dispatch"]
    newer = cell.model_copy(update={"metrics": {"missing": ["aten.unheard_of.default"]}})
    assert "class Recorder" in Matrix(Selection()).script(cell.case, cell.check, newer)


def test_a_missing_library_cannot_tell(script, tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('a broken commit')")
    (tmp_path / "script.py").write_text(script(f"{NF4}/forward"))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.returncode, "a broken commit" in done.stdout) == (125, True)


@pytest.mark.parametrize(
    ("recipe", "says"),
    [("segfaults", "SIGSEGV"), pytest.param("hangs", "Timeout (", marks=pytest.mark.slow)],
)
def test_a_crash_or_a_hang_of_an_outside_adapter_ends_every_process(cli, tmp_path, recipe, says):
    file = tmp_path / "new" / "script.py"
    cli("repro", toy(recipe), *TOY, "--out", file)
    file.write_text(file.read_text().replace("later(120 ", "later(5 "))
    marked = os.environ | {"SCRIPT_UNDER_TEST": str(file)}
    done = subprocess.run([sys.executable, file], env=marked, capture_output=True, text=True)
    assert (done.returncode, says in done.stderr) == (1, True), done.stderr
    environments = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    assert not any(each.get("SCRIPT_UNDER_TEST") == str(file) for each in environments)


def test_a_script_shows_what_each_rank_raised(cli, tmp_path):
    cli("repro", toy("raises_unlike_on_each_rank"), *TOY, "--out", tmp_path / "script.py")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "\nKeyError: 'one of two'" in done.stderr
    assert "\nIndexError: one of two" in done.stderr


def test_only_one_known_cell_is_taken(cli):
    assert "names 11 cells" in cli("repro", NF4, code=2)
    assert "nearest" in cli("repro", f"{NF4}/forwards", code=2)


def test_a_run_keeps_code_unless_it_names_something_private(tmp_path):
    source = (ROOT / "examples/rounding_adapter.py").read_text().replace("127", "0")
    (tmp_path / "open.py").write_text(source)
    private = source.replace('"rounding"', '"private"') + "CACHE = '/home/adalove/cache/x.pt'\n"
    (tmp_path / "private.py").write_text(private)
    cells = [f"{name}/int8/fsdp2/before/base/w2/forward" for name in ("rounding", "private")]
    adapters = [f"--adapter={tmp_path}/{name}.py:Rounding" for name in ("open", "private")]
    done = program("run", *cells, *adapters, "--device", "cpu", "--out", tmp_path / "out")
    assert {cell.status for cell in cells_in(tmp_path / "out").values()} == {"wrong"}
    assert list(files.load(tmp_path / "out").scripts) == cells[:1]
    assert "class Rounding(Adapter)" in (tmp_path / "out/index.html").read_text()
    assert f"no code for {cells[1]}" in done.stdout
    assert not any("adalove" in file.read_text() for file in (tmp_path / "out").iterdir())


def test_the_recorded_run_has_a_script_for_every_red_finding():
    run = recorded("full.json")
    red = {f.scripted(run).id for f in findings(run) if f.example.status in RED}
    assert red == run.scripts.keys()


ADAPTER = '''
"""Its names are the kit's too, and its text has \\\\ and \\""" in it."""
from __future__ import annotations

import neighbour
from qfsdp_matrix import Adapter, Recipe

def verify(model):
    for name in ("a", "b"):
        if name == "c":
            break
    else:
        return model

class Mine(Adapter):
    name = "mine"
    recipes = (Recipe("float", trainable=True, saves_memory=False, quantizes=False),)

    def quantize_before_shard(self, model, recipe, calibrate):
        assert neighbour.TEXT == "a\\tb"
        return verify(model)

    quantize_after_shard = quantize_before_shard

if __name__ == "__main__":
    raise SystemExit(3)
'''


def test_an_outside_adapter_goes_in_as_it_stands(cli, tmp_path):
    (tmp_path / "mine.py").write_text(ADAPTER)
    (tmp_path / "neighbour.py").write_text(r'TEXT = "a\tb"')
    cell_id = "mine/float/fsdp2/before/base/w2/forward"
    done = run_script(cli("repro", cell_id, "--adapter", f"{tmp_path}/mine.py:Mine"), cell_id)
    assert (done.returncode, done.stdout.count(": pass")) == (0, 2), done.stdout
