"""The `repro` command: one cell as a script."""

import argparse

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import ids


def main(args: argparse.Namespace) -> int:
    typed = args.cell.strip().removeprefix("#")
    matrix = Matrix(Selection((typed,), adapters=tuple(args.adapters), seed=args.seed))
    cells = cell_ids(matrix.plan)
    if cells[1:]:
        raise UsageError(f"{typed} names {len(cells)} cells; give one, such as {cells[0]}")
    script = matrix.script(*ids.parse(cells[0]))
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(script, encoding="utf-8")
    else:
        print(script, end="")
    return 0
