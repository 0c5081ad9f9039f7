"""Finds the recorded findings that a pasted error shows.

The exception, its message and its frames must agree together. A message that anybody's program can
give counts only in the recorded frame, and with a sign that the model was sharded.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from qfsdp_matrix.analysis import tracebacks
from qfsdp_matrix.analysis.findings import Finding, findings
from qfsdp_matrix.analysis.notes import KNOWN_ERRORS, NOTES, KnownError, Note, note_for
from qfsdp_matrix.analysis.tracebacks import Raised, squashed
from qfsdp_matrix.results.cells import LOUD, Cell, Results

# What differs between two cases of one fault, and a pattern for all that it may be.
_VARYING = {
    r"(?:torch\.)?float8_\w+|(?:c10::)?Float8_\w+": r"[\w.:]{0,7}[Ff]loat8_\w{1,12}?",
    r"\b(?:torch\.)?b?float(?:16|32|64)\b|\b(?:c10::)?(?:BFloat16|Half|[Ff]loat)\b": (
        r"(?:torch\.|c10::)?(?:[bB]?[fF]loat(?:16|32|64)?|Half)"
    ),
    r"\b(?:torch\.)?u?int\d+\b|\b(?:Char|Byte|(?:un)?signed char)\b": (
        r"(?:(?:torch\.)?u?int\d{1,2}|Char|Byte|(?:un)?signedchar)"
    ),
    r"\b(?!DTensor)[A-Z]\w+Tensor\b": r"\w{1,60}Tensor",
    r"\b(?!aten|torch)(?:\w+\.)+(?:weight|bias)\b": r"[\w.]{1,200}?(?:weight|bias)",
    r"(?<=state_dict for )\w+": r"\w{1,80}",
    r"(?<=[\[(])[-\d, ]*(?=[\])])": r"[-\d,]{0,80}",
    r"0x[0-9a-f]+|(?<![A-Za-z_\d])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?:x\d+)*": r"[-+.\dxa-f]{1,40}",
}
_SPLIT = re.compile("|".join(f"({pattern})" for pattern in _VARYING))
_FRAME = re.compile(r'File "(\S+\.py)", line \d+,? in (\S+)')
_FSDP = "torch/distributed/"
_OURS = re.compile(r"(qfsdp_cases|cases|adapters|qfsdp_adapters|qfsdp_matrix/runner)/")
_SIGNALS = {"SIGSEGV": "Segmentationfault", "SIGFPE": "Floating", "SIGABRT": "Aborted"}
_SHORTEST = 24  # characters of a library's own words, for them to be known without a frame
_MOST_EXCEPTIONS = 60


@dataclass(frozen=True)
class Match:
    finding: Finding
    run: Results
    sure: bool
    closeness: tuple[float, ...]


@cache
def _wording(message: str) -> re.Pattern[str]:
    """The message's first sentence, for any shape, dtype, tensor type and parameter."""
    first, _, rest = message.strip().partition("\n")
    if first.endswith(":"):  # a heading, as over the keys that could not be loaded
        first += rest.strip().partition("\n")[0].partition(": ")[0]
    text = re.split(r", (?:arg_)?types=|(?<=.{30})\. ", first[:240])[0].rstrip(".")
    parts, at = [], 0
    for found in _SPLIT.finditer(text):
        any_of_it = list(_VARYING.values())[(found.lastindex or 1) - 1]
        parts += [re.escape(squashed(text[at : found.start()])), any_of_it]
        at = found.end()
    return re.compile("".join([*parts, re.escape(squashed(text[at:]))]))


@cache
def _frames(traceback: str) -> list[tuple[str, str]]:
    """The frames that are in FSDP or in a library other than torch. The innermost is last."""
    last = re.split(r"Traceback \(most recent call last\)", traceback)[-1]
    return [
        (file, function)
        for file, function in _FRAME.findall(last)
        if "/" in file and not _OURS.match(file)
        if file.startswith(_FSDP) or not file.startswith("torch/")
    ]


def _is_its_own_words(cell: Cell) -> bool:
    """Whether the message alone identifies the fault.

    It does if FSDP or a backend raised it with a `raise` or an `assert` of its own, and it is long.
    """
    pairs = [*pairwise(cell.traceback.splitlines())]
    source = next((line for frame, line in reversed(pairs) if "File " in frame), "")
    file = cell.frame.partition(":")[0]
    deliberate = source.strip().startswith(("raise ", "assert "))
    words = re.sub(r"\\?\W", "", _SPLIT.sub("", cell.message.partition(": ")[2]))
    in_a_library = any(file == other for other, _ in _frames(cell.traceback))
    return deliberate and in_a_library and len(words) >= _SHORTEST


def _overlap(raised: Raised, cell: Cell) -> float:
    files = {file for file, _ in _frames(cell.traceback)}
    return sum(any(f.is_in(file) for f in raised.frames) for file in files) / (len(files) or 1)


def _is_worded_as(raised: Raised, known: Note | KnownError) -> bool:
    return bool(known.pasted and re.search(known.pasted, raised.message, re.VERBOSE))


def _verdict(raised: Raised, cell: Cell) -> bool | None:
    """Whether it is this cell's failure for sure, or None if it is not even like it."""
    file, _, function = cell.frame.partition(":")
    if cell.status == "crash":
        signal = next((words for name, words in _SIGNALS.items() if name in cell.message), "?")
        if raised.kind != "crash" or not raised.message.startswith(signal):
            return None
        return True if file and any(f.is_in(file, function) for f in raised.frames[-3:]) else None
    kind, _, message = cell.message.partition(": ")
    wording = _wording(message)
    if cell.status == "hang" or raised.kind not in (kind, "") or not message:
        return None
    if not (wording.match if raised.kind else wording.search)(raised.message):
        return None
    own_words, recorded = _is_its_own_words(cell), _frames(cell.traceback)
    if not raised.frames:
        return own_words
    if not recorded:
        return None
    if not any(f.is_in(*recorded[-1][: 2 - own_words]) for f in raised.frames):
        # A release may have moved it within the library.
        package = _FSDP if recorded[-1][0].startswith(_FSDP) else recorded[-1][0].partition("/")[0]
        if any(package in frame.before for frame in raised.frames[-3:]):
            return own_words
        return None
    through_fsdp = any(file.startswith(_FSDP) for file, _ in recorded)
    if through_fsdp and raised.whole and _FSDP not in raised.stack:
        return False
    if own_words or recorded[-1][0].startswith(_FSDP):
        return own_words or raised.frames[-1].is_in(file)
    return raised.frames[-1].is_in(file) and raised.shows_sharding


def _matches(raised: Raised, run: Results, found: list[Finding]) -> Iterator[Match]:
    # A note may know this wording from another release or device.
    notes = [n for n in NOTES if _is_worded_as(raised, n) and re.search(n.pasted_in, raised.stack)]
    for finding in found:
        noted = [cell for cell in finding.cells if notes and note_for(cell) in notes]
        verdict = True if noted else _verdict(raised, finding.example)
        if verdict is None:
            continue
        cells = noted or finding.cells
        types = set(re.findall(r"\w+Tensor(?= dispatch)|(?<=')\w+(?=' object)", cells[0].message))
        sharded = raised.shows_sharding or not raised.whole
        closeness = (
            cells[0].backend in raised.stack + raised.message,
            any(re.search(rf"(?<![A-Za-z]){name}", raised.message) for name in types),
            bool(cells[0].fsdp) == sharded,
            round(_overlap(raised, cells[0]), 1),
        )
        yield Match(Finding(finding.signature, cells), run, verdict, closeness)


def matching(paste: str, runs: Sequence[Results]) -> list[Match]:
    """The closest matches that are sure or, if none is, those that are only related.

    They come from the first run that has any.
    """
    raised, related = tracebacks.exceptions(paste), list[Match]()
    del raised[_MOST_EXCEPTIONS // 2 : -_MOST_EXCEPTIONS // 2]  # of many, the first and the last
    for run in runs:
        loud = [f for f in findings(run) if f.example.status in LOUD | {"unsupported"}]
        best: dict[str, Match] = {}
        for each in raised:
            matches = list(_matches(each, run, loud))
            sure = [match for match in matches if match.sure]
            closest = max((match.closeness for match in sure), default=())
            best |= {m.finding.signature: m for m in sure if m.closeness == closest}
            related = related or sorted(matches, key=lambda match: match.closeness, reverse=True)
        if best:
            return sorted(best.values(), key=_order)
    return related


def without_a_cell(paste: str) -> list[KnownError]:
    raised = tracebacks.exceptions(paste)[-_MOST_EXCEPTIONS:]

    def fits(error: KnownError, each: Raised) -> bool:
        is_there = not each.frames or bool(re.search(error.pasted_in, each.stack))
        return is_there and _is_worded_as(each, error)

    return [error for error in KNOWN_ERRORS if any(fits(error, each) for each in raised)]


def patterns(finding: Finding) -> list[str]:
    """For the page, which has only a message to go by. They fit it without its white space."""
    cell = finding.example
    kind, _, message = cell.message.partition(": ")
    if cell.status not in ("error", "unsupported") or not message:
        return []
    noted = (note.pasted for note in map(note_for, finding.cells) if note and note.pasted)
    heading = f"{re.escape(kind)}:" * (len(squashed(message)) < _SHORTEST)
    return [heading + _wording(message).pattern, *dict.fromkeys(map(squashed, noted))]


def _order(match: Match) -> tuple[bool, bool, str, int]:
    cell = match.finding.example
    return cell.fsdp is None, note_for(cell) is None, cell.backend, -len(match.finding.cells)
