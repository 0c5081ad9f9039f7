"""What `explain` prints."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from qfsdp_matrix.analysis.findings import Finding, findings, rerun_command
from qfsdp_matrix.analysis.nearest import Neighbours
from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.report.text import (
    coverage_lines,
    device_name,
    one_line,
    printable,
    stack_line,
    without_fsdp,
)
from qfsdp_matrix.results.cells import RED, WORST_FIRST, Cell, Results
from qfsdp_matrix.results.signatures import symptom

_MOST_FINDINGS = 6
_NO_MATCH = (
    "No match: no recorded failure looks like this error. That does not mean that the set-up"
    " works; `qfsdp-matrix run --model ...` tries it on your stack."
)


def of_cells(
    prefix: str, cells: list[Cell], origin: str, run: Results, runs: Sequence[Results]
) -> str:
    partly = coverage_lines(run, {cell.case for cell in cells if cell.status == "pass"})
    heading = "\n".join([_tally(prefix, cells), *partly, *_red_elsewhere(cells, runs)])
    return _text(heading, findings(run, cells), origin, run, runs)


def of_matches(found: list[Finding], origin: str, run: Results, runs: Sequence[Results]) -> str:
    return _text("" if found else _NO_MATCH, found, origin, run, runs)


def _text(
    heading: str, found: list[Finding], origin: str, run: Results, runs: Sequence[Results]
) -> str:
    parts = [f"From {origin} of {run.run.date or 'unknown date'}. {stack_line(run)}", heading]
    neighbours = Neighbours(run)
    for finding in found[:_MOST_FINDINGS]:
        parts.append("\n".join(_wrapped(*row) for row in _describe(finding, run, runs, neighbours)))
    if more := found[_MOST_FINDINGS:]:
        parts.append(f"{len(more)} more findings match; an id prefix narrows them.")
    return printable("\n\n".join(filter(None, parts)))


def _wrapped(label: str, text: str) -> str:
    if label in ("rerun", "upstream"):  # to be copied whole
        return f"  {label + ':':<14}{one_line(text, 1000)}"
    first = f"  {label + ':':<14}" if label else ""
    wrapper = textwrap.TextWrapper(
        100, first, " " * 16, break_long_words=False, break_on_hyphens=False
    )
    lines = []
    for line in printable(text).splitlines():
        lines += wrapper.wrap(line)
        wrapper.initial_indent = wrapper.subsequent_indent
    return "\n".join(lines)


def _tally(prefix: str, cells: list[Cell]) -> str:
    setups: dict[str, Counter[str]] = {}
    for cell in cells:
        setup = f"{cell.fsdp}/{cell.order}" if cell.fsdp else "op"
        setups.setdefault(f"{cell.backend}/{cell.recipe}/{setup}", Counter())[cell.status] += 1
    if len(setups) > 15:
        setups = {prefix: sum(setups.values(), Counter())}
    return "\n".join(
        f"{name}: "
        + ", ".join(f"{n[status]} {status}" for status in WORST_FIRST[::-1] if n[status])
        for name, n in setups.items()
    )


def _describe(
    finding: Finding, run: Results, runs: Sequence[Results], neighbours: Neighbours
) -> Iterator[tuple[str, str]]:
    cell = finding.example
    more = f" and {len(finding.cells) - 1} more cells" if finding.cells[1:] else ""
    yield "", f"{cell.status}{f' at {cell.stage}' if cell.stage else ''}: {cell.id}{more}"
    note = note_for(cell)
    if note:
        yield "cause", note.cause
    yield "seen" if note else "cause", one_line(cell.message, 300)
    if cell.status == "untested":
        return
    if len(recipes := list(dict.fromkeys(c.recipe for c in finding.cells))) > 1:
        yield "recipes", ", ".join(recipes)
    if alone := without_fsdp(cell):
        yield "without FSDP", alone
    yield from _versions(cell, runs)
    if note and note.advice:
        yield "instead", note.advice
    passed = [near.id for near in islice(neighbours.of(cell), 3)]
    yield "passed", "\n".join(passed) or "no quantized set-up passed this check in this scenario"
    if note and note.upstream:
        yield "upstream", note.upstream
    yield "rerun", rerun_command(cell, run)


def _versions(cell: Cell, runs: Sequence[Results]) -> Iterator[tuple[str, str]]:
    stacks: dict[str, dict[str, None]] = {"affected": {}, "passes on": {}, "other fault": {}}
    for run in runs:
        other = next((c for c in run.cells if c.id == cell.id and c.status != "untested"), None)
        if other:
            label = "affected" if symptom(other)[:2] == symptom(cell)[:2] else "other fault"
            stacks["passes on" if other.status == "pass" else label][_stack(cell, run)] = None
    yield from ((label, "\n".join(found)) for label, found in stacks.items() if found)


def _stack(cell: Cell, run: Results) -> str:
    packages = run.environment.packages.items()
    names = [f"{n} {v}" for n, v in packages if n == "torch" or cell.backend in n]
    return f"{', '.join(names)}; {device_name(run.environment)}"


def _red_elsewhere(cells: list[Cell], runs: Sequence[Results]) -> list[str]:
    """A cell that passed here may not pass on the reader's stack."""
    passed = {cell.id for cell in cells if cell.status == "pass"}
    lines = []
    for run in runs:
        if red := [cell for cell in run.cells if cell.id in passed and cell.status in RED]:
            worst = min(red, key=lambda cell: WORST_FIRST.index(cell.status))
            more = f" and {len(red) - 1} more" if red[1:] else ""
            lines.append(f"  {_stack(worst, run)}\n    {worst.status}: {worst.id}{more}")
    return ["Passed here, and failed in another run:", *lines] if lines else []
