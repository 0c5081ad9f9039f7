"""Errors that are shown to the user as one message, with no traceback."""

import difflib
import traceback
from collections.abc import Iterable


class UsageError(Exception):
    """Input that the program cannot act on. The command exits 2."""


class RunStopped(Exception):
    """The run cannot go on. Its finished cells are saved."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    nearest = difflib.get_close_matches(name, list(dict.fromkeys(valid)), n=4, cutoff=0)
    return UsageError(f"unknown {kind} {name!r}; the nearest are: {', '.join(nearest)}")


def moved_in_torch(error: BaseException) -> str | None:
    """What to say, if the error comes of a private name that this torch no longer has.

    Every use of such a name is in a module that is called `torch_private`.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    # A lazy module's own __getattr__ may be the one to raise.
    if frames[1:] and frames[-1].f_code.co_name == "__getattr__" and module.startswith("torch"):
        module = frames[-2].f_globals.get("__name__", "")
    ours = module.startswith("qfsdp_") and module.endswith(".torch_private")
    if not (ours and isinstance(error, ImportError | AttributeError)):
        return None
    return (
        f"this torch lacks a private name that {module} uses ({str(error).partition(' (')[0]})."
        " Upgrade qfsdp-matrix, or use a torch that it was tested on"
    )
