"""The report as one static page. Its script draws every view from the data embedded here."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from qfsdp_matrix.findings import findings, rerun_command
from qfsdp_matrix.nearest import Neighbours
from qfsdp_matrix.notes import note_for
from qfsdp_matrix.report import pivot
from qfsdp_matrix.report.text import device_name, stack_line
from qfsdp_matrix.results import Results

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
)


class _Table:
    """Stores each distinct value once. Ten runs share most of their messages and tracebacks."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._indices: dict[str, int] = {}

    def index(self, value: Any) -> int:
        key = json.dumps(value)
        if key not in self._indices:
            self._indices[key] = len(self.values)
            self.values.append(value)
        return self._indices[key]


def _data(runs: Sequence[Results]) -> dict[str, Any]:
    positions = {i: n for n, i in enumerate(dict.fromkeys(c.id for run in runs for c in run.cells))}
    outcomes, texts = _Table(), _Table()
    described = []
    for run in runs:
        neighbours = Neighbours(run.cells)
        signatures = {cell.id: f.signature for f in findings(run.cells) for cell in f.cells}
        cells, nearest = [-1] * len(positions), [-1] * len(positions)
        for cell in run.cells:
            outcome = cell.model_dump(
                include={
                    "status",
                    "stage",
                    "rank",
                    "message",
                    "cause",
                    "frame",
                    "tolerance",
                    "metrics",
                },
                exclude_defaults=True,
                mode="json",
            )
            if cell.status != "pass":
                outcome |= {
                    "finding": signatures[cell.id],
                    "traceback": texts.index(cell.traceback),
                }
                if note := note_for(cell):
                    known = {"cause": note.cause, "advice": note.advice, "upstream": note.upstream}
                    outcome["note"] = texts.index(known)
                if near := next(neighbours.of(cell), None):
                    nearest[positions[cell.id]] = positions[near.id]
            cells[positions[cell.id]] = outcomes.index(outcome)
        one_each = {cell.backend: cell for cell in run.cells}
        described.append(
            {
                "environment": run.environment.model_dump(mode="json"),
                "device": device_name(run.environment),
                "stack": stack_line(run),
                "date": run.run.date,
                "complete": run.complete,
                # What follows the id in the command that reruns a cell.
                "flags": {
                    backend: "--device" + rerun_command(cell, run).partition(" --device")[2]
                    for backend, cell in one_each.items()
                },
                "cells": cells,
                "nearest": nearest,
            }
        )
    return {
        "ids": list(positions),
        "outcomes": outcomes.values,
        "texts": texts.values,
        "runs": described,
    }


def render(runs: Sequence[Results]) -> str:
    """The page opens on the first run."""
    plain = pivot.overview(runs[0].cells).to_html(border=0, index_names=False)
    template = _TEMPLATES.get_template("page.html")
    return template.render(data=_data(runs), stack=stack_line(runs[0]), plain=plain)
