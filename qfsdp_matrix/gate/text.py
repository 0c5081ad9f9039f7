"""The gate's decision as plain text, or as Markdown that fits a pull-request comment."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from qfsdp_matrix.analysis.findings import rerun_command
from qfsdp_matrix.gate.policy import Change, Decision
from qfsdp_matrix.report.text import code, needed_by, one_line, plural, stack_line
from qfsdp_matrix.results.cells import RED
from qfsdp_matrix.results.signatures import signature

_SECTIONS = {
    "misfit": "The adapter does not fit",
    "regression": "Regressions",
    "figure": "Figures that got worse",
    "waived": "Waived",
    "new_pass": "New passes",
    "other_check": "Red under another version of their check, so record the baseline again",
    "changed": "Failures whose cause changed",
    "new_cell": "New cells",
    "other_figure": "Figures that differ, between runs of another seed or suite",
    "dropped": "Cells that the profile no longer has",
}
_FOLDED = tuple(_SECTIONS[name] for name in ("changed", "new_cell", "dropped"))
_MOST_IN_MARKDOWN = 8  # entries in a section
_COMMENT = 65_000  # characters; GitHub takes 65,536

Quote = Callable[[str, int], str]


def render(decision: Decision, markdown: bool, commits: Sequence[str] | None = None) -> str:
    quote: Quote = code if markdown else one_line
    verdict = "cannot tell" if decision.cannot_tell else "FAILED" if decision.failed else "passed"
    parts = [f"## qfsdp-matrix gate: {verdict}" if markdown else f"qfsdp-matrix gate: {verdict}"]
    if commits:
        parts.append(f"Base {quote(commits[0], 200)}, head {quote(commits[1], 200)}.")
    parts += [_scope(decision, quote), *decision.unfit]
    for heading, entries in _sections(decision, quote):
        if entries:
            parts.append(_markdown(heading, entries) if markdown else _text(heading, entries))
    ordered = sorted(decision.changes, key=lambda change: list(_SECTIONS).index(_section(change)))
    cells = [f"- {_transition(change)}: {quote(change.cell.id, 200)}" for change in ordered]
    heading = f"Every cell that changed ({len(cells)})"
    if cells and markdown:
        room = _COMMENT - len("\n\n".join(parts))
        parts.append(_folded(heading, _as_many_as_fit(cells, room)))
    elif cells:
        parts.append("\n".join([f"{heading}:", *cells]))
    return "\n\n".join(parts)


def _scope(decision: Decision, quote: Quote) -> str:
    """With the cells that could not have shown a regression."""
    narrowed = f", narrowed to {quote(' '.join(decision.only), 200)}" if decision.only else ""
    was_red = {cell.id for cell in decision.baseline.cells if cell.status in RED}
    now = [cell for cell in decision.results.cells if cell.id in decision.scope]
    red = sum(cell.status in RED and cell.id in was_red for cell in now)
    untested = sum(cell.status == "untested" for cell in now)
    return (
        f"{plural(len(decision.scope), 'cell')} compared{narrowed}: {red} red already, and"
        f" {untested} untested. {quote(stack_line(decision.results), 300)}"
    )


def _text(heading: str, entries: list[list[str]]) -> str:
    return "\n".join([f"{heading}:", *("- " + "\n    ".join(entry) for entry in entries)])


def _markdown(heading: str, entries: list[list[str]]) -> str:
    lines = ["- " + "\n  - ".join(entry) for entry in entries[:_MOST_IN_MARKDOWN]]
    if rest := entries[_MOST_IN_MARKDOWN:]:
        lines.append(f"- and {len(rest)} more, in the text output")
    if heading.startswith(_FOLDED):
        return _folded(heading, lines)
    return "\n".join([f"### {heading}", *lines])


def _folded(heading: str, lines: list[str]) -> str:
    return "\n".join([f"<details><summary>{heading}</summary>", "", *lines, "", "</details>"])


def _as_many_as_fit(lines: list[str], room: int) -> list[str]:
    for count, line in enumerate(lines):
        room -= len(line) + 1
        if room < 0:
            return [*lines[:count], f"- and {len(lines) - count} more, in the text output"]
    return lines


def _section(change: Change) -> str:
    return "waived" if change.waiver else change.kind


def _transition(change: Change) -> str:
    if change.figure:
        return change.figures
    return f"{change.old.status if change.old else 'new'} -> {_status_now(change)}"


def _status_now(change: Change) -> str:
    if change.new:
        return change.new.status
    return "dropped" if change.kind == "dropped" else "missing"


def _sections(decision: Decision, quote: Quote) -> Iterator[tuple[str, list[list[str]]]]:
    groups: dict[str, dict[object, list[Change]]] = {name: defaultdict(list) for name in _SECTIONS}
    for change in decision.changes:
        # A new pass belongs to the finding that it ends.
        cell = change.old if change.kind == "new_pass" else change.new
        finding = change.figure or (cell and (cell.finding or signature(cell)))
        groups[_section(change)][change.cell.backend, finding, id(change.waiver)].append(change)
    for section, heading in _SECTIONS.items():
        if section == "new_pass" and decision.strict:
            heading += ", which --strict fails on until the baseline is updated"
        if section == "new_cell" and decision.strict:
            heading += ", of which --strict fails on the wrong ones"
        ordered = sorted(
            groups[section].values(), key=lambda g: (g[0].cell.status != "wrong", -len(g))
        )
        count = sum(map(len, ordered))
        yield f"{heading} ({count})", [_entry(group, decision, quote) for group in ordered]
    idle = decision.idle_waivers
    yield "Waivers that excused nothing", [[f"{quote(w.id, 200)} {why}"] for w, why in idle]
    differences = decision.baseline.environment.differences(decision.results.environment)
    for fact in ("seed", "suite"):
        old, new = (getattr(run.run, fact) for run in (decision.baseline, decision.results))
        differences += [f"{fact}: {old} -> {new}"] * (old != new)
    yield "The environments differ", [[quote(line, 200)] for line in differences]


def _entry(group: list[Change], decision: Decision, quote: Quote) -> list[str]:
    first = group[0]
    before = "/".join(sorted({c.old.status if c.old else "new" for c in group}))
    more = f" and {len(group) - 1} more" if group[1:] else ""
    what = first.figures if first.figure else f"{before} -> {_status_now(first)}"
    lines = [f"{what}: {quote(first.cell.id, 200)}{more}"]
    if first.kind == "dropped":
        return lines
    if first.new is None:
        lines.append("not in the results; to judge less on purpose, use --only or --backend")
    elif first.new.message:
        lines.append(f"now: {quote(first.new.message, 240)}")
    if first.new and first.old and first.old.message:
        lines.append(f"was: {quote(first.old.message, 160)}")
    failing = first.old if first.old and first.old.is_misfit else first.new
    if failing and failing.frame:
        lines.append(f"in: {quote(failing.frame, 160)}")
    lines += [f"no longer works: {quote(call, 160)}" for call in first.broken_calls[:2]]
    if first.new and first.new.status in RED and (part := needed_by(first.new)):
        lines.append(f"needed by: {quote(part, 160)}")
    if first.kind == "misfit":
        lines.append("change the adapter to fit, and give it with --adapter; see docs/gate.md")
    if first.waiver:
        lines.append(f"reason: {quote(first.waiver.reason, 240)}")
    return [*lines, f"rerun: {quote(rerun_command(first.cell, decision.results), 400)}"]
