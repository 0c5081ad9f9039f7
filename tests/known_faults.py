"""The tables of docs/findings.md: every note, with a recorded cell that shows it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.analysis.notes import KNOWN_ERRORS, NOTES, Note, note_for
from qfsdp_matrix.report.text import code
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Cell, Results

START, END = "<!-- generated from notes.toml -->\n", "<!-- end of what is generated -->\n"


def updated(page: str, runs: Sequence[Results]) -> str:
    """The page with its tables written anew. An example comes from the first run that has one."""
    examples: dict[str, Cell] = {}
    for cell in (cell for run in runs for finding in findings(run) for cell in finding.cells):
        if note := note_for(cell):
            examples.setdefault(note.cause, cell)
    known = [(note, examples[note.cause]) for note in NOTES if note.cause in examples]
    silent = [_row(note, cell) for note, cell in known if cell.status == "wrong"]
    loud = [_row(note, cell) for note, cell in known if cell.status != "wrong"]
    others = [f"| {error.doing} | {error.cause} | {error.advice} |\n" for error in KNOWN_ERRORS]
    tables = (
        _table("Wrong, with no error", "Fault | Instead | Cell", silent),
        _table("Errors", "Fault | Instead | Cell, and message", loud),
        _table("Errors that no cell gives", "Doing | Fault | Instead", others),
    )
    return "\n".join([page.partition(START)[0] + START, *tables, END + page.partition(END)[2]])


def _table(title: str, columns: str, rows: list[str]) -> str:
    return f"## {title}\n\n| {columns} |\n|---|---|---|\n{''.join(rows)}"


def _row(note: Note, cell: Cell) -> str:
    link = f"([upstream]({note.upstream}))" if note.upstream else ""
    evidence = "" if cell.status == "wrong" else cell.message.partition("\n")[0]
    columns = (
        " ".join(filter(None, [note.cause, link])),
        note.advice,
        "<br>".join(code(text, 100) for text in (cell.id, evidence) if text),
    )
    return "| " + " | ".join(column.replace("|", r"\|") for column in columns) + " |\n"


if __name__ == "__main__":
    _page, *_runs = map(Path, sys.argv[1:])
    _text = updated(_page.read_text(encoding="utf-8"), [files.load(run) for run in _runs])
    _page.write_text(_text, encoding="utf-8")
