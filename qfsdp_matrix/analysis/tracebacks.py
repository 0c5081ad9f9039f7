"""Finds the exceptions in a log, as people paste one.

A terminal may have wrapped a line anywhere, so all that is compared has its white space removed.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile

# What a launcher, a mail program, pytest or rich puts before each line. The group is a rank.
_PREFIX = re.compile(
    r"(?:[>│|] ?|E {3}|\[(?:rank|default) ?(\d+)\]: ?|(\d+): |\[\d+,(\d+)\]<std\w+>:"
    r"|\(\w+ pid=(\d+)[^)]{0,40}\) |\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]? )"
)
_RANK = re.compile(r"\[rank\d+\]:")
_RAISED = re.compile(r"(?:^|[\s:\]|])(?:\w{1,40}\.){0,8}(\w{0,40}(?:Error|Exception))(?:: |:?$)")
_FATAL = re.compile(r"Fatal Python error: (.*)")
_START = re.compile(r"Traceback \(most recent call last\)")
_HANDLED = "During handling of the above exception"
_FRAME = re.compile(r'\.py"?(?:,line|:)\d+[,:]?in')
_SHARDED = re.compile(r"(?i)fsdp|fully_?shard|dtensor")
_LONGEST_LINE = 4000
_MESSAGE_LINES = 12
_FRAME_LINES = 600


def squashed(text: str) -> str:
    return "".join(text.split())


@dataclass(frozen=True)
class Frame:
    before: str
    """Ends with the file's path."""
    after: str
    """Begins with the function's name."""

    def is_in(self, file: str, function: str = "") -> bool:
        return self.before.endswith(file) and self.after.startswith(function)


@dataclass(frozen=True)
class Raised:
    kind: str
    """The exception's class. Empty for a message that was pasted without it."""
    message: str
    stack: str = ""
    whole: bool = False
    """The stack is there from its first frame."""
    on_ranks: bool = False

    @cached_property
    def frames(self) -> list[Frame]:
        """The innermost last."""
        stack = self.stack
        return [
            Frame(
                stack[max(found.start() - 150, 0) : found.start() + 3],
                stack[found.end() : found.end() + 80],
            )
            for found in _FRAME.finditer(stack)
        ]

    @property
    def shows_sharding(self) -> bool:
        return self.on_ranks or bool(_SHARDED.search(self.stack + self.message))


def _by_rank(paste: str) -> dict[str, list[str]]:
    """Ranks write between each other's lines. A line with no prefix goes on from the last one."""
    streams: dict[str, list[str]] = defaultdict(list)
    rank = ""
    # Only one of a run of equal lines, since a log may hold millions of blank ones.
    for line, _ in groupby(paste.splitlines()):
        if len(line) > _LONGEST_LINE:  # a progress bar before it, or a list of keys after it
            line = f"{line[: _LONGEST_LINE // 2]} {line[-_LONGEST_LINE // 2 :]}"
        if ranked := _RANK.search(line):
            line = line[ranked.start() :]
        while prefix := _PREFIX.match(line):
            rank, line = next(filter(None, prefix.groups()), rank), line[prefix.end() :]
        streams[rank].append(line.rstrip(" │"))
    return streams


def _in_stream(lines: list[str], on_ranks: bool) -> Iterator[Raised]:
    last: Raised | None = None
    start, whole = 0, False
    for number, line in enumerate(lines):
        if _HANDLED in line:
            last = None
        elif _START.search(line):
            start, whole = number, True
        elif fatal := _FATAL.search(line):  # its frames follow, the innermost first
            after = lines[number + 1 : number + _FRAME_LINES]
            own = takewhile(lambda text: not _FATAL.search(text), after)
            frames = [text for text in own if "File " in text]
            yield Raised("crash", squashed(fatal[1]), squashed("".join(reversed(frames))))
        elif ("Error" in line or "Exception" in line) and (raised := _RAISED.search(line)):
            if last:
                yield last
            rest = lines[number + 1 : number + _MESSAGE_LINES]
            ends = (i for i, text in enumerate(rest) if not text.strip() or _START.search(text))
            message = squashed("".join([line[raised.end() :], *rest[: next(ends, None)]]))
            stack = squashed("".join(lines[max(start, number - _FRAME_LINES) : number]))
            stack = stack.replace("\\", "/")
            last = Raised(raised[1], message[:_LONGEST_LINE], stack, whole, on_ranks)
            start, whole = number + 1, False
    if last:
        yield last


def exceptions(paste: str) -> list[Raised]:
    """Those that were not handled, each once. A text that names none is taken for a message."""
    streams = _by_rank(paste)
    found = (each for rank, lines in streams.items() for each in _in_stream(lines, bool(rank)))
    text = squashed("".join(line for lines in streams.values() for line in lines))
    return list(dict.fromkeys(found)) or [Raised("", text[-_LONGEST_LINE:])]
