"""Errors that are shown to the user as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Input that the program cannot act on. The command exits 2."""


class RunStopped(Exception):
    """The run cannot go on. Its finished cells are saved."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    nearest = difflib.get_close_matches(name, list(dict.fromkeys(valid)), n=4, cutoff=0)
    return UsageError(f"unknown {kind} {name!r}; the nearest are: {', '.join(nearest)}")
