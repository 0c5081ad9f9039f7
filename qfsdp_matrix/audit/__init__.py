"""Checks a user's own training job while it runs. See docs/audit.md."""

import os
from pathlib import Path

__all__ = ["watch"]


def watch(folder: str | os.PathLike[str], steps: int = 3) -> None:
    """Have this process write down its first `steps` steps in `folder`, if it becomes a rank.

    Call it at the top of the script. `qfsdp-matrix audit --out FOLDER` then gives the report.
    """
    from . import files, watcher  # which imports torch

    if not watcher.is_a_ranks_child():
        watcher.Watcher(folder, steps)
        files.mark_start(Path(folder))
