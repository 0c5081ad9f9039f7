"""What is known of a finding beyond its message: notes.toml, matched to cells."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell


@dataclass(frozen=True)
class Note:
    ids: list[str]
    match: str
    """A regular expression for the cell's cause or, if it has none, its message."""
    cause: str
    advice: str = ""
    upstream: str = ""
    pasted: str = ""
    """A regular expression for how other releases word the same failure."""
    finding: str = ""
    """A name that makes one finding of the several symptoms that one patch would fix."""
    versions: str = ""
    """The releases that it was seen in, where that is more than the pinned one."""
    script: str = ""
    """For a silent fault: its demonstration in examples/faults."""


@cache
def notes() -> list[Note]:
    text = Path(__file__).with_name("notes.toml").read_text(encoding="utf-8")
    return [Note(**entry) for entry in tomllib.loads(text)["note"]]


def note_for(cell: Cell) -> Note | None:
    """Notes explain a status that was observed. They never set one."""
    if cell.status in ("pass", "untested", "harness_error"):
        return None
    for note in notes():
        if re.search(note.match, cell.cause or cell.message) and any(
            ids.matches(pattern, cell.id) for pattern in note.ids
        ):
            return note
    return None
