"""The `explain` command: from a set-up or a traceback to its cause and the way out."""

import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from qfsdp_matrix import ids, results_file
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.findings import Finding, findings, normalize, rerun_command, symptom
from qfsdp_matrix.nearest import Neighbours
from qfsdp_matrix.notes import note_for
from qfsdp_matrix.report.text import device_name, one_line, printable, stack_line
from qfsdp_matrix.results import LOUD, RED, WORST_FIRST, Cell, Results

MAX_PASTE_BYTES = 8 * 2**20
_RECORDED = Path(__file__).with_name("recorded")
_MOST_FINDINGS = 6
_SHORTEST_PHRASE = 18  # characters; a shorter message could be anybody's


def explain(prefix: str | None, error_file: str | None, paths: Sequence[Path]) -> int:
    """The first run gives the answer; the others tell which versions are affected."""
    paste = _read(error_file) if error_file else ""
    shipped = [_RECORDED / "full.json", *sorted(_RECORDED.glob("sweep/*.json"))]
    runs = [results_file.load(path) for path in paths or [*shipped, _RECORDED / "gpu.json"]]
    if error_file:
        matched = ((run, _matching(paste, run)) for run in runs)
        run, found = next((match for match in matched if match[1]), (runs[0], []))
        heading = (
            ""
            if found
            else (
                "No match: no recorded failure looks like this error. That does not mean that the"
                " set-up works; `qfsdp-matrix run --model ...` tries it on your stack."
            )
        )
    else:
        run, cells = _selected(prefix or "", runs)
        found = findings(cells)
        heading = "\n".join([_tally(prefix or "", cells), *_red_elsewhere(cells, runs)])
    source = "these results" if paths else "the recorded run"
    print(printable(f"From {source} of {run.run.date or 'unknown date'}. {stack_line(run)}"))
    if heading:
        print(f"\n{printable(heading)}")
    neighbours = Neighbours(run.cells)
    for finding in found[:_MOST_FINDINGS]:
        print()
        for label, text in _describe(finding, run, runs, neighbours):
            print(_wrapped(label, text))
    if found[_MOST_FINDINGS:]:
        print(f"\n{len(found) - _MOST_FINDINGS} more findings match; an id prefix narrows them.")
    return int(bool(error_file) and not found)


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


def _read(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(MAX_PASTE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read {name}: {error.strerror}; --error takes a file, or -"
        ) from None
    if len(data) > MAX_PASTE_BYTES:
        raise UsageError(f"the log is over {MAX_PASTE_BYTES >> 20} MiB; give only the traceback")
    if b"\0" in data:
        raise UsageError("the traceback is not UTF-8 text (UTF-16, perhaps); save it as UTF-8")
    if not data.strip():
        raise UsageError("the traceback is empty")
    return data.decode("utf-8-sig", errors="replace")


def _selected(prefix: str, runs: Sequence[Results]) -> tuple[Results, list[Cell]]:
    prefix = prefix.strip().removeprefix("#")
    for run in runs:
        by_id = {cell.id: cell for cell in run.cells}
        if chosen := ids.select(prefix, by_id):
            return run, [by_id[cell_id] for cell_id in chosen]
    depth = prefix.count("/") + 1
    raise unknown("id prefix", prefix, ("/".join(c.id.split("/")[:depth]) for c in runs[0].cells))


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


def _matching(paste: str, run: Results) -> list[Finding]:
    """The findings whose message the paste holds, in any release's wording, shapes and paths."""
    lines = (
        re.sub(r"^(?:[\s>│|]*\[?rank\s*\d+\]?:?)*[\s>│|]*", "", s)
        for s in printable(paste).splitlines()
    )
    kept = [line.rstrip(" │")[:2000] for line in lines]
    # Joined, for a message that a terminal or a mail program wrapped.
    text = " ".join(" ".join(kept).split())
    normal = " ".join(" ".join(normalize(line, 2000) for line in kept).split())
    worded = cache(lambda pattern: bool(pattern and re.search(pattern, text)))
    found = []
    for finding in findings(run.cells):
        cell = finding.example
        if cell.status not in LOUD | {"unsupported"}:
            continue
        phrase = normalize(cell.message.partition(": ")[2] or cell.message).partition(". ")[0]
        # A note that knows this very wording also knows which recipes it comes from.
        if known := [c for c in finding.cells if (note := note_for(c)) and worded(note.pasted)]:
            found.append(Finding(finding.signature, known))
        elif len(phrase) >= _SHORTEST_PHRASE and phrase in normal:
            found.append(finding)
    # A traceback that names a library is about that library, if any finding of it fits.
    found = [f for f in found if f.example.backend in text] or found
    return sorted(found, key=lambda f: (f.example.fsdp is None, f.example.backend, -len(f.cells)))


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
    alone = cell.stage in ("import", "reference") or cell.fsdp is None
    yield "without FSDP", "it fails too" if alone else "the model quantizes and runs"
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
