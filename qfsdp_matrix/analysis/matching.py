"""Finds the recorded findings that a pasted traceback shows."""

import re
from functools import cache

from qfsdp_matrix.analysis.findings import Finding, findings
from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.results.cells import LOUD, Results
from qfsdp_matrix.results.signatures import normalize

_SHORTEST_PHRASE = 18  # characters; a shorter message could be anybody's


def matching(paste: str, run: Results) -> list[Finding]:
    """The findings whose message the paste holds, in any release's wording, shapes and paths."""
    lines = (re.sub(r"^(?:[\s>│|]*\[?rank\s*\d+\]?:?)*[\s>│|]*", "", s) for s in paste.splitlines())
    kept = [line.rstrip(" │")[:2000] for line in lines]
    # Joined, for a message that a terminal or a mail program wrapped.
    text = " ".join(" ".join(kept).split())
    normal = " ".join(" ".join(normalize(line, 2000) for line in kept).split())
    worded = cache(lambda pattern: bool(pattern and re.search(pattern, text)))
    found = []
    for finding in findings(run):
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
