"""Which versions a run really tried, and how a finding fares in other runs."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from qfsdp_matrix.analysis.findings import Finding
from qfsdp_matrix.analysis.notes import processor_note
from qfsdp_matrix.results.cells import Cell, Results
from qfsdp_matrix.results.signatures import symptom

Fate = Literal["affected", "not affected", "another fault", "not run"]


def versions(results: Results, cells: Collection[Cell] | None = None) -> dict[str, str]:
    """Of torch, and of the packages that these cells ran. By default, the run's."""
    ran = [c for c in (results.cells if cells is None else cells) if c.status != "untested"]
    users = {cell.backend for cell in ran}
    users.update(*(scenario.split("+") for scenario in {cell.scenario or "" for cell in ran}))
    if (results.environment.model or "").startswith("hf:"):
        users.add(results.run.roles.framework)
    owners = results.run.packages

    def was_used(package: str) -> bool:
        own = {name for name, needs in owners.items() if package in needs}
        return bool(own & users) or not own

    packages = results.environment.packages.items()
    return {n: v for n, v in packages if n != "qfsdp-matrix" and (n == "torch" or was_used(n))}


def fates(
    finding: Finding, own: Results, runs: Sequence[Results], by_id: Sequence[dict[str, Cell]]
) -> Iterator[tuple[Results, Fate, Cell | None]]:
    """Each run, whose cells `by_id` has, with what became of it, and a cell that shows that."""
    needs = own.environment.cpu_features if all(map(processor_note, finding.cells)) else []
    for run, cells in zip(runs, by_id, strict=True):
        fate, cell = _fate(finding, cells)
        # A pass on a processor that cannot show the fault says nothing of it.
        is_blind = fate != "affected" and not {*needs} <= {*run.environment.cpu_features}
        yield (run, "not run", None) if is_blind else (run, fate, cell)


def _fate(finding: Finding, cells: dict[str, Cell]) -> tuple[Fate, Cell | None]:
    pairs = [(ours, cells[ours.id]) for ours in finding.cells if ours.id in cells]
    pairs = [pair for pair in pairs if pair[1].status not in ("untested", "harness_error")]
    for ours, theirs in pairs:
        if symptom(ours)[:2] == symptom(theirs)[:2] or ours.finding == theirs.finding != "":
            return "affected", theirs
    if other := next((theirs for _, theirs in pairs if theirs.status != "pass"), None):
        return "another fault", other
    return ("not affected", pairs[0][1]) if pairs else ("not run", None)


def neighbours(runs: Sequence[Results]) -> list[int]:
    """For each run, the one to compare it with: the next older or, for the oldest, the next."""
    shared = [
        n for n in runs[0].environment.packages if all(n in r.environment.packages for r in runs)
    ]

    def age(index: int) -> tuple[list[list[int]], int]:
        packages = runs[index].environment.packages
        releases = (re.split(r"[+ ]", packages[name])[0] for name in shared)
        return [[int(part) for part in re.findall(r"\d{1,9}", each)] for each in releases], index

    found = []
    for index, run in enumerate(runs):
        kind = run.environment.device, run.run.suite
        alike = [i for i, r in enumerate(runs) if (r.environment.device, r.run.suite) == kind]
        order = sorted(alike if alike[1:] else range(len(runs)), key=age)
        place = order.index(index)
        found.append(order[place - 1 if place else min(1, len(order) - 1)])
    return found
