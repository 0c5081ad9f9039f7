"""Runs the real program, and makes results files for the commands that only read them."""

import subprocess
import sys
from functools import cache
from pathlib import Path

from qfsdp_matrix.analysis.works import USES
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Cell, Environment, Results
from qfsdp_matrix.results.signatures import signature

ROOT = Path(__file__).parent.parent
TOYS = Path(__file__).with_name("toy_adapters.py")
TOY = ("--adapter", f"{TOYS}:Toy")
HIDDEN = ("--adapter", f"{TOYS.with_name('toy_hidden.py')}:Hidden")
PROGRAM = (sys.executable, "-m", "qfsdp_matrix")


def program(*arguments, code=0, **options):
    done = subprocess.run(
        [*PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


_loaded = cache(files.load)


def recorded(name):
    """One of reports/, which the tests share and so must not change."""
    return _loaded((ROOT / "reports" / name).resolve())


def cells_in(folder):
    return {cell.id: cell for cell in files.load(folder).cells}


def run(folder, *arguments):
    """With one worker unless told, since each imports the backends and another test runs too."""
    program("run", "--jobs", 1, *arguments, "--device", "cpu", "--no-code", "--out", folder)
    return cells_in(folder)


def statuses(cells):
    return {cell_id: cell.status for cell_id, cell in cells.items()}


def toy(recipe, check="forward", setup="fsdp2/before/base"):
    return f"toy/{recipe}/{setup}/w2/{check}"


def hidden(recipe, check, scenario="base"):
    return f"hidden/{recipe}/fsdp2/before/{scenario}/w2/{check}"


def made_up(file, cells, complete=True, run=(), **environment):
    """`cells` maps an id to a status, or to a cell's fields."""
    made = [
        Cell(id=cell_id, **({"status": fields} if isinstance(fields, str) else fields))
        for cell_id, fields in cells.items()
    ]
    for cell in made:
        cell.finding = signature(cell)
    facts = {"device": "cpu", "packages": {"torch": "2.13.0"}} | environment
    files.save(
        Results(complete=complete, environment=Environment(**facts), run=dict(run), cells=made),
        file,
    )
    return file


def whole_case(case, share=0.3, trainable=False, **changes):
    """Cells for `made_up`, in which every check passes but for the changes."""
    checks = {
        check for use, own in USES.items() for check in own if not (trainable and use == "adapters")
    }
    cells = {check: {"status": "pass"} for check in sorted(checks)}
    cells["forward"]["metrics"] = {"quantization_error": changes.pop("error", 0.01)}
    cells["memory"]["metrics"] = {"bytes_per_rank": int(1000 * share), "float_bytes_per_rank": 1000}
    for check, status in changes.items():
        cells[check] |= {"status": status, "message": f"{check} is {status}"}
    return {f"{case}/{check}": cell for check, cell in cells.items() if cell["status"]}
