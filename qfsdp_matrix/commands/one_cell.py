"""What a script of `repro` calls to run its whole cell."""

import tempfile
from pathlib import Path

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import children
from qfsdp_matrix.report.text import printable, stack_line
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import RED

CANNOT_TELL = 125  # which `git bisect run` skips


def run_cell(cell_id: str, *options: str) -> int:
    """The options are those of `run`. Returns the script's exit status."""
    children.interrupt_on_signals()
    with tempfile.TemporaryDirectory() as folder:
        done = children.program(["run", cell_id, *options, "--no-code", "--out", folder], None)
        try:
            results = files.load(Path(folder))
            [cell] = results.cells
        except (UsageError, ValueError):
            print(f"cannot tell: {done.stderr.strip() or done.stdout.strip()}")
            return CANNOT_TELL
    actual = f"{cell.status}: {cell.message}" if cell.message else cell.status
    lines = stack_line(results), cell.traceback, f"expected: {cell.id} passes", f"actual: {actual}"
    print(printable("\n".join(filter(None, lines))))
    if cell.status == "pass":
        return 0
    return 1 if cell.status in RED | {"unsupported"} and cell.stage != "import" else CANNOT_TELL
