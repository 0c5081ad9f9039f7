"""Cells as tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from qfsdp_matrix.results.cells import WORST_FIRST, Cell


def _square(statuses: Any) -> str:
    worst = min(statuses, key=WORST_FIRST.index)
    count = int((statuses == worst).sum())
    return str(worst) if count == len(statuses) else f"{worst} {count}/{len(statuses)}"


def overview(cells: Sequence[Cell]) -> Any:
    """A frame with recipes down the side, and FSDP generation and order across."""
    rows = [
        (f"{c.backend}/{c.recipe}", f"{c.fsdp} {c.order}" if c.fsdp else "ops", c.status)
        for c in cells
    ]
    frame = pd.DataFrame(rows, columns=["recipe", "setup", "status"])
    grid = frame.groupby(["recipe", "setup"], sort=False)["status"].agg(_square).unstack()
    setups = sorted(grid.columns, key=lambda name: (name[:5], name.endswith("after")))
    return grid.reindex(index=frame["recipe"].unique(), columns=setups).fillna("-")
