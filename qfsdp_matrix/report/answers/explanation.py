"""The evidence that `explain` prints for an error, an id prefix or `--all`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qfsdp_matrix.analysis import caveats, stacks
from qfsdp_matrix.analysis.advice import Adviser
from qfsdp_matrix.analysis.findings import Finding, findings, rerun_command, titles
from qfsdp_matrix.analysis.matching import Match
from qfsdp_matrix.analysis.notes import KnownError, note_for
from qfsdp_matrix.analysis.table import Table
from qfsdp_matrix.report import text
from qfsdp_matrix.report.text import labelled, one_line, plural, printable, stack_line
from qfsdp_matrix.results.cells import RED, WORST_FIRST, Cell, Results

_MOST_FINDINGS = 6
_MOST_RECIPES = 5
_NO_MATCH = (
    "No match: no recorded failure is surely this error. That does not mean that the set-up"
    " works; `qfsdp-matrix run --model ...` tries it on your stack."
)
_FATES = {"affected": "affected", "not affected": "passes on", "another fault": "other fault"}


@dataclass(frozen=True)
class Source:
    origin: str
    run: Results
    """The one that gives the answer."""
    runs: Sequence[Results]
    differences: str
    """From the installed versions."""

    def lines(self, cells: list[Cell]) -> list[str]:
        date = self.run.run.date or "unknown date"
        first = f"From {self.origin} of {date}. {stack_line(self.run, cells)}"
        return [first, *filter(None, [text.unfinished(self.run), self.differences])]


def of_cells(prefix: str, cells: list[Cell], source: Source) -> str:
    run = source.run
    facts = [*source.lines(cells), _tally(prefix, cells), *_red_elsewhere(cells, source.runs)]
    facts += [f"In some of these cells, {limit}" for limit in caveats.of_cells(cells, run)]
    found = _findings(findings(run, cells), source)
    return printable("\n\n".join(["\n".join(facts), *found]))


def of_matches(matches: list[Match], source: Source) -> str:
    found = [match.finding for match in matches]
    heading = "\n".join(source.lines([finding.example for finding in found]))
    return printable("\n\n".join([heading, *_findings(found, source)]))


def of_known_errors(errors: list[KnownError]) -> str:
    rows = [[("", e.doing), ("cause", e.cause), ("instead", e.advice)] for e in errors]
    return "\n\n".join(labelled(own, column=16) for own in rows)


def of_no_match(related: list[Match]) -> str:
    found = [match.finding for match in related[:3]]
    named = titles(found)
    lines = [f"  {one_line(named[f.signature])}\n    {f.example.id}" for f in found]
    heading = ["", "These have a like message, but the paste does not show their frames:"]
    return printable("\n".join([_NO_MATCH, *heading * bool(lines), *lines]))


def _findings(found: list[Finding], source: Source) -> list[str]:
    adviser = Adviser(Table(source.run))
    by_id = [{cell.id: cell for cell in run.cells} for run in source.runs]
    parts = [
        labelled(_describe(finding, source, by_id, adviser), column=16)
        for finding in found[:_MOST_FINDINGS]
    ]
    if more := found[_MOST_FINDINGS:]:
        parts.append(f"And {plural(len(more), 'more finding')}; an id prefix narrows them.")
    return parts


def _tally(prefix: str, cells: list[Cell]) -> str:
    setups: dict[str, list[Cell]] = {}
    for cell in cells:
        setup = f"{cell.fsdp}/{cell.order}" if cell.fsdp else "op"
        setups.setdefault(f"{cell.backend}/{cell.recipe}/{setup}", []).append(cell)
    shown = {prefix: cells} if len(setups) > 15 else setups
    return "\n".join(f"{name}: {text.tally(own)}" for name, own in shown.items())


def _describe(
    finding: Finding, source: Source, by_id: list[dict[str, Cell]], adviser: Adviser
) -> Iterator[tuple[str, str]]:
    cell = finding.example
    yield "", text.heading(finding)
    note = note_for(cell)
    if note:
        yield "cause", note.cause
    yield "seen" if note else "cause", one_line(cell.message, 300)
    if cell.status == "untested":
        return
    if part := text.needed_by(cell):
        yield "needed by", part
    if cell.blame:
        yield "whose", f"{cell.blame}'s: a float model fails in the same way"
    recipes = {(c.backend, c.recipe): c.id for c in reversed(finding.cells)}
    if others := sorted(i for i in recipes.values() if i != cell.id):
        rest = [f"and {plural(len(others) - _MOST_RECIPES, 'more recipe')}"]
        yield "also", "\n".join(others[:_MOST_RECIPES] + rest * bool(others[_MOST_RECIPES:]))
    if alone := text.without_fsdp(cell):
        yield "without FSDP", alone
    seen: dict[str, dict[str, None]] = {label: {} for label in _FATES.values()}
    for run, fate, there in stacks.fates(finding, source.run, source.runs, by_id):
        if there:
            seen[_FATES[fate]][stack_line(run, [there])] = None
    yield from ((label, "\n".join(found)) for label, found in seen.items() if found)
    if note and note.advice:
        yield "instead", note.advice
    if passed := adviser.passing(cell):
        yield "passed", "\n".join(other.id for other in passed)
    if note and note.upstream:
        yield "upstream", note.upstream
    yield "rerun", rerun_command(cell, source.run)


def _red_elsewhere(cells: list[Cell], runs: Sequence[Results]) -> list[str]:
    """A cell that passed here may not pass on the reader's stack."""
    passed = {cell.id for cell in cells if cell.status == "pass"}
    lines = []
    for run in runs:
        if red := [cell for cell in run.cells if cell.id in passed and cell.status in RED]:
            worst = min(red, key=lambda cell: WORST_FIRST.index(cell.status))
            more = f" and {len(red) - 1} more" if red[1:] else ""
            lines.append(f"  {stack_line(run, [worst])}\n    {worst.status}: {worst.id}{more}")
    return ["Passed here, and failed in another run:", *lines] if lines else []
