"""The gate's decision as plain text, or as Markdown that fits a pull-request comment."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from qfsdp_matrix.analysis.findings import rerun_command
from qfsdp_matrix.analysis.gate import Change, Decision
from qfsdp_matrix.report.text import code, one_line, plural, stack_line
from qfsdp_matrix.results.signatures import signature

_SECTIONS = {
    "regression": "Regressions",
    "figure": "Figures that got worse",
    "waived": "Waived",
    "new_pass": "New passes",
    "changed": "Failures whose cause changed",
    "new_cell": "New cells",
    "other_figure": "Figures that differ, between runs of another seed or suite",
}
_MOST_IN_MARKDOWN = 8  # entries in a section; a comment holds 65,536 characters

Quote = Callable[[str, int], str]


def render(decision: Decision, markdown: bool) -> str:
    quote: Quote = code if markdown else one_line
    title = f"qfsdp-matrix gate: {'FAILED' if decision.failed else 'passed'}"
    narrowed = f", narrowed to {quote(' '.join(decision.only), 200)}" if decision.only else ""
    stack = quote(stack_line(decision.results), 300)
    parts = [
        f"## {title}" if markdown else title,
        f"{plural(decision.compared, 'cell')} compared{narrowed}. {stack}",
        *decision.unfit,
    ]
    for heading, entries in _sections(decision, quote):
        if markdown and len(entries) > _MOST_IN_MARKDOWN:
            rest = len(entries) - _MOST_IN_MARKDOWN
            entries = [*entries[:_MOST_IN_MARKDOWN], [f"and {rest} more, in the text output"]]
        if entries:
            indent = "\n  - " if markdown else "\n    "
            lines = ("- " + indent.join(entry) for entry in entries)
            parts.append("\n".join([f"### {heading}" if markdown else f"{heading}:", *lines]))
    return "\n\n".join(parts)


def _sections(decision: Decision, quote: Quote) -> Iterator[tuple[str, list[list[str]]]]:
    groups: dict[str, dict[object, list[Change]]] = {name: defaultdict(list) for name in _SECTIONS}
    for change in decision.changes:
        section: str = "waived" if change.waiver else change.kind
        # A new pass belongs to the finding that it ends.
        cell = change.old if change.kind == "new_pass" else change.new
        finding = change.figure or (cell and (cell.finding or signature(cell)))
        groups[section][change.cell.backend, finding, id(change.waiver)].append(change)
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
    now = first.new.status if first.new else "missing"
    what = first.figures if first.figure else f"{before} -> {now}"
    lines = [f"{what}: {quote(first.cell.id, 200)}{more}"]
    if first.new is None:
        lines.append("not in the results; to judge less on purpose, use --only or --backend")
    elif first.new.message:
        lines.append(f"now: {quote(first.new.message, 240)}")
    if first.new and first.old and first.old.message:
        lines.append(f"was: {quote(first.old.message, 160)}")
    if first.waiver:
        lines.append(f"reason: {quote(first.waiver.reason, 240)}")
    return [*lines, f"rerun: {quote(rerun_command(first.cell, decision.results), 400)}"]
