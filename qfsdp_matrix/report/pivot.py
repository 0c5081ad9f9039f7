"""Cells as tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from qfsdp_matrix.results import WORST_FIRST, Cell, Results


def stack_line(results: Results) -> str:
    """The device first, so that a CPU result never reads as a GPU one."""
    environment = results.environment
    device = f"GPU ({environment.gpu or 'CUDA'})" if environment.device == "cuda" else "CPU only"
    if environment.ranks_per_gpu == 2:
        device += ", two ranks on one GPU"
    packages = [f"{n} {v}" for n, v in environment.packages.items() if n != "qfsdp-matrix"]
    model = [f"model {environment.model}"] if environment.model else []
    return f"{device}: {', '.join([*packages, *model])}"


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
