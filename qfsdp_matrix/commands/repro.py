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


def main(args: argparse.Namespace) -> int:
    typed = args.cell.strip().removeprefix("#")
    matrix = Matrix(Selection((typed,), adapters=tuple(args.adapters), seed=args.seed))
    cells = cell_ids(matrix.plan)
    if cells[1:]:
        raise UsageError(f"{typed} names {len(cells)} cells; give one, such as {cells[0]}")
    script = matrix.script(*ids.parse(cells[0]), _seen(cells[0], args), whole=args.whole)
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(script, encoding="utf-8")
    else:
        print(script, end="")
    return 0


def _seen(cell_id: str, args: argparse.Namespace) -> Cell | None:
    """The cell in --results, or in a recorded run of the versions that are installed."""
    for run in recorded_runs.load(args.results):
        for cell in (cell for cell in run.cells if cell.id == cell_id):
            if args.results or not recorded_runs.against_installed(stacks.versions(run, [cell])):
                return cell
    return None
