"""A cell's script, written afresh, agrees with the cell where this package is not installed."""

import ast
import subprocess
import sys

import pytest

from product import ROOT, TOY, cells_in, made_up, program, recorded, toy
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import RED
from recorded_code import disagreement, hides_this_package, in_plain_torch, run_script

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


def run_file(file):
    return subprocess.run([sys.executable, file], capture_output=True, text=True)


def test_the_scripts_environment_lacks_this_package():
    assert hides_this_package()


@pytest.mark.parametrize("cell_id", [RAISES, f"{NF4}/checkpoint", "bitsandbytes/nf4/op/split"])
def test_a_script_agrees_with_its_recorded_cell(script, cells, cell_id):
    done = run_script(script(cell_id), cell_id)
    assert disagreement(cells[cell_id], done) == ""
    assert "torch 2." in done.stdout
    ending = [line.partition(":")[0] for line in done.stdout.splitlines()[-2:]]
    assert ending == ["expected", "actual"]
    other = cells[cell_id].model_copy(update={"status": "wrong", "message": "another cause: no"})
    assert disagreement(other, done)


def test_a_script_passes_where_its_fault_is_not(cells):
    sound = cells["native/int8/fsdp2/before/base/w2/checkpoint"]
    text = Matrix(Selection()).script(sound.case, sound.check, cells[f"{NF4}/checkpoint"])
    assert disagreement(sound, run_script(text, sound.id)) == ""


def test_no_script_gives_its_optimizer_nothing_to_train(script):
    text = script("modelopt/fp8_compressed/fsdp2/before/odd_dims/w2/optimizer")
    assert text is None or "add_lora" in text


def test_every_finding_in_plain_torch_has_a_short_script_with_nothing_unused(script, tmp_path):
    for cell in in_plain_torch(recorded("full.json")):
        text = script(cell.id)
        assert text and text.count("\n") <= 160, cell.id
        assert cell.backend == "native" or "qfsdp" not in text, cell.id
        tree = ast.parse(text)
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        defined = {node.name for node in tree.body if hasattr(node, "name")}
        assert defined | {name.id for name in names if name.id.isupper()} <= read, cell.id
        imported = {node.names[0].name for node in tree.body if isinstance(node, ast.Import)}
        assert imported <= {"torch", *sys.stdlib_module_names}, cell.id
        (tmp_path / f"{cell.id.replace('/', '-')}.py").write_text(text)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F"]
    done = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


def test_a_script_is_short_only_where_the_cells_fault_is_known(cli, tmp_path, monkeypatch):
    assert NO_ERROR in cli("repro", RAISES)
    assert "run_cell(" in cli("repro", RAISES, "--whole")
    for status in ("pass", "wrong"):
        mine = made_up(tmp_path / "mine.json", {RAISES: status})
        assert "run_cell(" in cli("repro", RAISES, "--results", mine)
    monkeypatch.setattr("qfsdp_matrix.commands.recorded_runs.against_installed", lambda _: "other")
    assert "run_cell(" in cli("repro", RAISES)


def test_a_missing_library_cannot_tell(script, tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('a broken commit')")
    (tmp_path / "script.py").write_text(script(RAISES))
    done = run_file(tmp_path / "script.py")
    assert (done.returncode, "a broken commit" in done.stdout) == (125, True)


@pytest.mark.parametrize(
    ("recipe", "code", "says"),
    [
        ("sound", 0, "actual: pass"),
        ("segfaults", 1, "SIGSEGV"),
        ("needs_a_package", 125, "is not installed"),
    ],
)
def test_the_whole_cell_has_the_same_exit_codes(cli, tmp_path, recipe, code, says):
    cli("repro", toy(recipe), *TOY, "--out", tmp_path / "new" / "script.py")
    done = run_file(tmp_path / "new" / "script.py")
    assert (done.returncode, says in done.stdout) == (code, True), done.stdout + done.stderr


def test_only_one_known_cell_is_taken(cli):
    assert "names 11 cells" in cli("repro", NF4, code=2)
    assert "nearest" in cli("repro", f"{NF4}/forwards", code=2)


def test_a_run_keeps_scripts_and_none_of_an_outside_adapters_source(tmp_path):
    source = (ROOT / "examples/rounding_adapter.py").read_text().replace("127", "0")
    (tmp_path / "mine.py").write_text(source + "CACHE = '/home/someone/cache/x.pt'\n")
    cells = "rounding/int8/fsdp2/before/base/w2/forward", RAISES
    chosen = (
        f"--adapter={tmp_path}/mine.py:Rounding",
        "--backend=rounding",
        "--backend=bitsandbytes",
    )
    program("run", *cells, *chosen, "--device", "cpu", "--out", tmp_path / "out")
    assert {cell.status for cell in cells_in(tmp_path / "out").values()} == {"wrong", "error"}
    assert list(files.load(tmp_path / "out").scripts) == [RAISES]
    assert not any("x.pt" in file.read_text() for file in (tmp_path / "out").iterdir())


def test_the_recorded_run_has_a_script_for_every_finding_in_plain_torch():
    run = recorded("full.json")
    red = {f.scripted(run).id for f in findings(run) if f.example.status in RED}
    assert {cell.id for cell in in_plain_torch(run)} <= run.scripts.keys() <= red
