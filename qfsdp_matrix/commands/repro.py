"""The `repro` command: one cell as a script."""

import argparse

from qfsdp_matrix.analysis import stacks
from qfsdp_matrix.commands import recorded_runs
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell

_WHOLE = '''\
"""Runs one cell with qfsdp-matrix. Exits 0 if it passes, 1 if not, and 125 if it cannot tell."""

import sys

from qfsdp_matrix.commands.one_cell import run_cell

status = run_cell(
{arguments})
sys.exit(status)
'''


def main(args: argparse.Namespace) -> int:
    typed = args.cell.strip().removeprefix("#")
    matrix = Matrix(Selection((typed,), adapters=tuple(args.adapters), seed=args.seed))
    cells = cell_ids(matrix.plan)
    if cells[1:]:
        raise UsageError(f"{typed} names {len(cells)} cells; give one, such as {cells[0]}")
    short = None if args.whole else matrix.script(*ids.parse(cells[0]), _seen(cells[0], args))
    script = short or _through_this_package(cells[0], matrix.selection)
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(script, encoding="utf-8")
    else:
        print(script, end="")
    return 0


def _through_this_package(cell_id: str, selection: Selection) -> str:
    arguments = [cell_id, *(f"--adapter={locator}" for locator in selection.adapters)]
    if selection.seed:
        arguments.append(f"--seed={selection.seed}")
    return _WHOLE.format(arguments="".join(f"    {each!r},\n" for each in arguments))


def _seen(cell_id: str, args: argparse.Namespace) -> Cell | None:
    """The cell in --results, or in a recorded run of the versions that are installed."""
    for run in recorded_runs.load(args.results):
        for cell in (cell for cell in run.cells if cell.id == cell_id):
            if args.results or not recorded_runs.against_installed(stacks.versions(run, [cell])):
                return cell
    return None
