"""Markdown, CSV and JUnit."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

import pandas as pd

from qfsdp_matrix.analysis.findings import findings, rerun_command
from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.report import naming, pivot
from qfsdp_matrix.report.text import caveat_lines, code, plural, printable, stack_line, unfinished
from qfsdp_matrix.results.cells import Results

_CSV_FIELDS = (
    *("id", "backend", "recipe", "fsdp", "order", "scenario", "world_size", "check", "status"),
    *("stage", "rank", "message", "finding", "tolerance", "seconds"),
)
_JUNIT = {"pass": None, "untested": "skipped", "unsupported": "skipped", "harness_error": "error"}
_JUNIT_COUNTS = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def markdown(runs: Sequence[Results]) -> str:
    lines = ["# Quantized models under FSDP"]
    for run in runs:
        lines += ["", f"## {code(stack_line(run), 400)}", ""]
        if not run.complete:
            lines += [f"**{unfinished(run)}**", ""]
        grid = pivot.overview(run.cells)
        rows = [["recipe", *(re.sub(r"[^\w ]", "", name) for name in grid.columns)]]
        rows.append(["---"] * len(rows[0]))
        for recipe, squares in grid.iterrows():
            marked = (f"**{s}**" if s.startswith("wrong") else s for s in squares)
            rows.append([code(recipe).replace("|", r"\|"), *marked])
        lines += [f"| {' | '.join(row)} |" for row in rows]
        lines += ["", "Each square has its worst status and, if not all, how many cells have it."]
        lines += [line for text in caveat_lines(run) for line in ("", code(text, 600))]
        lines += ["", "### Findings", ""]
        for finding in findings(run):
            cell, note = finding.example, note_for(finding.example)
            count = plural(len(finding.cells), "cell")
            lines.append(f"- **{cell.status}**, {count}: {code(cell.message)}")
            lines += [f"  - {note.cause}"] if note else []
            lines.append(f"  - {code(rerun_command(cell, run), 400)}")
    return "\n".join(lines) + "\n"


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv(runs: Sequence[Results]) -> str:
    rows = []
    for run in runs:
        shared = {"stack": stack_line(run), "complete": run.complete}
        for cell in run.cells:
            metrics = {k: v for k, v in cell.metrics.items() if isinstance(v, int | float)}
            row = {name: getattr(cell, name) for name in _CSV_FIELDS} | shared
            # A signature such as 1234e56789 would be read as a number.
            row["finding"] = cell.finding and f"#{cell.finding}"
            row |= {name: value for name, value in metrics.items() if name not in row}
            rows.append({_inert(key): _inert(value) for key, value in row.items()})
    frame = pd.DataFrame(rows, columns=None if rows else _CSV_FIELDS, dtype=object)
    return str(frame.to_csv(index=False, lineterminator="\r\n"))


def junit(runs: Sequence[Results]) -> str:
    root = Element("testsuites", name="qfsdp-matrix")
    for run, (key, _) in zip(runs, naming.names(runs), strict=True):
        # Tools that keep a test's history go by these names, and must not take one run for another.
        where = f" [{key}]" if runs[1:] else " [cuda]" * (run.environment.device == "cuda")
        suite = SubElement(root, "testsuite", name=printable(stack_line(run)))
        for cell in run.cells:
            names = {"classname": f"{cell.backend}.{cell.recipe}", "name": cell.id + where}
            attributes = {key: printable(name) for key, name in names.items()}
            case = SubElement(suite, "testcase", attributes, time=str(cell.seconds))
            if tag := _JUNIT.get(cell.status, "failure"):
                message = printable(f"{cell.status}: {cell.message}")
                problem = SubElement(case, tag, type=cell.status, message=message)
                problem.text = printable(f"{cell.traceback}\n{rerun_command(cell, run)}").strip()
        if not run.complete:
            case = SubElement(suite, "testcase", classname="run", name=f"complete{where}")
            SubElement(case, "error", message=unfinished(run))
        for attribute, tag in _JUNIT_COUNTS.items():
            suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    return tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]
