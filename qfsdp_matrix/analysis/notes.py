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
    """A regular expression for how other releases and devices word it. White space is ignored."""
    pasted_in: str = ""
    """A regular expression for a frame that such a traceback must have."""
    finding: str = ""
    """A name that makes one finding of the several symptoms that one patch would fix."""


@dataclass(frozen=True)
class KnownError:
    """One that no cell gives. tests/test_known_errors.py makes each happen."""

    doing: str
    pasted: str
    pasted_in: str
    """Both as in a `Note`. A message that is pasted with no frames needs no frame."""
    cause: str
    advice: str


_FILE = tomllib.loads(Path(__file__).with_name("notes.toml").read_text(encoding="utf-8"))
NOTES = [Note(**entry) for entry in _FILE["note"]]
KNOWN_ERRORS = [KnownError(**entry) for entry in _FILE["error"]]


@cache
def _worded(text: str) -> list[Note]:
    return [note for note in NOTES if re.search(note.match, text)]


def note_for(cell: Cell) -> Note | None:
    """Notes explain a status that was observed. They never set one."""
    if cell.status in ("pass", "untested", "harness_error"):
        return None
    for note in _worded(cell.cause or cell.message):
        if any(ids.matches(pattern, cell.id) for pattern in note.ids):
            return note
    return None


def gpu_warnings(cell: Cell) -> list[str]:
    """Faults that others have reported on GPUs, which a pass on a CPU cannot rule out."""
    return [
        f"reported on GPUs, and not reproduced here: {entry['text']} ({entry['source']})"
        for entry in _FILE["gpu"]
        if re.fullmatch(entry["cells"], cell.id)
    ]


def processor_note(cell: Cell) -> str | None:
    """What to say of a cell whose status is known to turn on the CPU that it runs on."""
    fitting = (entry for entry in _FILE["processor"] if re.fullmatch(entry["cells"], cell.id))
    return next((entry["text"] for entry in fitting), None)
