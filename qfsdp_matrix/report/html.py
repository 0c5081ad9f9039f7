"""The report as one static page. Its script draws every view from the data embedded here."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from qfsdp_matrix.analysis import works
from qfsdp_matrix.analysis.findings import findings, rerun_command
from qfsdp_matrix.analysis.nearest import Neighbours
from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.report import pivot
from qfsdp_matrix.report.text import coverage, device_name, stack_line, without_fsdp
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import WORST_FIRST, Results, Status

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


def _axes(case: ids.Case) -> dict[str, str]:
    """All that the page needs of a case, so that it never takes an id apart."""
    name = f"{case.backend}/{case.recipe}"
    axes = {"case": case.id, "backend": case.backend, "recipe": case.recipe, "name": name}
    if case.scenario:
        setup = f"{name}/{case.fsdp}/{case.order}"
        axes |= {"setup": setup, "scenario": case.scenario, "size": f"w{case.world_size}"}
    return axes


def _data(runs: Sequence[Results]) -> dict[str, Any]:
    positions = {i: n for n, i in enumerate(dict.fromkeys(c.id for run in runs for c in run.cells))}
    outcomes, texts, cases = _Table(), _Table(), _Table()
    described = []
    for run in runs:
        neighbours = Neighbours(run)
        found = findings(run)
        signatures = {cell.id: f.signature for f in found for cell in f.cells}
        checks: dict[ids.Case, dict[str, Status]] = {}
        cells, nearest = [-1] * len(positions), [-1] * len(positions)
        for cell in run.cells:
            if cell.fsdp:
                checks.setdefault(cell.case, {})[cell.check] = cell.status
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
                if alone := without_fsdp(cell):
                    outcome["alone"] = alone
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
                "partly": {
                    cases.index(_axes(case)): coverage(share)
                    for case, share in works.partly_quantized(run).items()
                },
                "roles": run.run.roles.model_dump(),
                "findings": [[positions[cell.id] for cell in f.cells] for f in found],
                "uses": {
                    cases.index(_axes(case)): texts.index(
                        [works.status(u, own, run.run.suite) for u in works.USES]
                    )
                    for case, own in checks.items()
                },
            }
        )
    return {
        "cells": [[cases.index(_axes(case)), check] for case, check in map(ids.parse, positions)],
        "cases": cases.values,
        "statuses": WORST_FIRST,
        "uses": {use: [works.FOUNDATION, *checks] for use, checks in works.USES.items()},
        "outcomes": outcomes.values,
        "texts": texts.values,
        "runs": described,
    }


def render(runs: Sequence[Results]) -> str:
    """The page opens on the first run."""
    plain = pivot.overview(runs[0].cells).to_html(border=0, index_names=False)
    template = _TEMPLATES.get_template("page.html")
    return template.render(data=_data(runs), stack=stack_line(runs[0]), plain=plain)
