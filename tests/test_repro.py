"""A cell's script agrees with the cell, where this package is not installed."""

import ast
import os
import subprocess
import sys

import psutil
import pytest

from product import ROOT, TOY, cells_in, program, recorded, toy
from qfsdp_cases.kit.checks import CHECKS
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import RED
from recorded_code import disagreement, hides_this_package, run_script

NF4 = "bitsandbytes/nf4/fsdp2/before/base/w2"


@pytest.fixture(scope="module")
def script():
    matrix = Matrix(Selection())
    return lambda cell_id: matrix.script(*ids.parse(cell_id))


def test_the_scripts_environment_lacks_this_package():
    assert hides_this_package()


@pytest.mark.parametrize(
    "cell_id",
    [
        f"{NF4}/checkpoint",
        "torchao/int8_weight_only/fsdp2/before/base/w2/forward",
        pytest.param("native/int8/fsdp2/before/mixed_bf16/w2/backward", marks=pytest.mark.slow),
    ],
)
def test_a_script_agrees_with_its_recorded_cell(script, cell_id):
    cell = next(cell for cell in recorded("full.json").cells if cell.id == cell_id)
    done = run_script(script(cell_id), cell_id)
    assert disagreement(cell, done) == ""
    assert "torch 2." in done.stdout
    assert "expected: " in done.stdout
    other = cell.model_copy(update={"status": "wrong", "message": "another cause: no"})
    assert disagreement(other, done)


@pytest.mark.parametrize(
    "cell_id",
    [
        f"{NF4}/state_dict",
        "modelopt/int4_compressed/fsdp1/after/base/w2/forward",
        "torchao/float8_all_gather/fsdp2/before/base/w2/state_dict",
        "torchao/nf4/op/to",
        "modelopt/int8_compressed/op/copy_",
        "torchao/nf4/op/fsdp2_dispatch",
    ],
)
def test_a_short_check_gets_a_short_script_with_nothing_of_other_cells(script, cell_id):
    text = script(cell_id)
    ast.parse(text)
    assert text.count("\n") < 250
    assert "qfsdp" not in text
    others = {"bitsandbytes", "modelopt", "torchao"} - {cell_id.partition("/")[0]}
    assert not any(name in text for name in (*others, "ColwiseParallel", "MixedPrecision"))


def test_a_missing_library_cannot_tell(script, tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('a broken commit')")
    (tmp_path / "script.py").write_text(script(f"{NF4}/forward"))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.returncode, "a broken commit" in done.stdout) == (125, True)


@pytest.mark.parametrize(("recipe", "says"), [("segfaults", "SIGSEGV"), ("hangs", "hang for")])
def test_a_crash_or_a_hang_of_an_outside_adapter_ends_every_process(cli, tmp_path, recipe, says):
    file = tmp_path / "new" / "script.py"
    cli("repro", toy(recipe), *TOY, "--out", file)
    file.write_text(file.read_text().replace("range(120)", "range(5)"))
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


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_every_check_has_a_script_that_passes(script, check):
    cell_id = f"control/float_lora/fsdp2/before/base/w2/{check}"
    done = run_script(script(cell_id), cell_id)
    assert done.returncode == 0, done.stdout
