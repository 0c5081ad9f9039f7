"""Checks a user's own training job while it runs. See docs/audit.md."""

import os

__all__ = ["watch"]


def watch(folder: str | os.PathLike[str], steps: int = 3) -> None:
    """Have this process write down its first `steps` steps in `folder`, if it becomes a rank.

    Call it at the top of the script. `qfsdp-matrix audit --out FOLDER` then gives the report.
    """
    from . import watcher  # which imports torch

    watcher.Watcher(folder, steps)
