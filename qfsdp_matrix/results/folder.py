"""The --out folder: cells are saved as they finish, and an earlier run is never destroyed."""

import fcntl
import os
import shutil
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Self

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Cell, Results
from qfsdp_matrix.results.files import JOURNAL, NAME

PAGE = "index.html"
SELECTION = ".selection.json"  # holds local paths, so it is removed when the run ends
_SCRATCH = ".qfsdp-scratch-"
_MARK = "made-by-qfsdp-matrix"  # a file in each of our scratch folders


def set_aside(folder: Path) -> str:
    """Move an earlier run's files to a new folder under `previous`. Returns what to say of it."""
    names = NAME, JOURNAL, PAGE, SELECTION
    earlier = [folder / name for name in names if (folder / name).exists()]
    if not earlier:
        return ""
    (folder / "previous").mkdir(exist_ok=True)
    stamp = datetime.fromtimestamp(earlier[0].stat().st_mtime).strftime("%Y%m%d-%H%M%S-")
    archive = Path(tempfile.mkdtemp(prefix=stamp, dir=folder / "previous"))
    archive.chmod(folder.stat().st_mode)
    for file in earlier:
        file.rename(archive / file.name)
    return f"The earlier run in {folder} was moved to {archive}"


class Output:
    """Holds the folder against other runs while it is open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._next_save = 0.0

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for mark in list(self.folder.glob(f"{_SCRATCH}*/{_MARK}")):  # left by a killed run
                shutil.rmtree(mark.parent, ignore_errors=True)
            self.scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=self.folder.resolve()))
            (self.scratch / _MARK).touch()
        except BlockingIOError:
            os.close(self._lock)
            raise UsageError(
                f"another run is writing to {self.folder}; choose another --out"
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot write to the folder {self.folder}: {error.strerror}"
            ) from None
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.close(self._lock)

    def start(self, results: Results, request: bytes) -> None:
        (self.folder / SELECTION).write_bytes(request)
        self.save(results)

    def add(self, results: Results, cell: Cell) -> None:
        results.cells.append(cell)
        with (self.folder / JOURNAL).open("a", encoding="utf-8") as journal:
            journal.write(cell.model_dump_json() + "\n")
        if time.monotonic() > self._next_save:
            self.save(results)

    def save(self, results: Results) -> None:
        started = time.monotonic()
        files.save(results, self.folder / NAME)
        (self.folder / JOURNAL).unlink(missing_ok=True)
        if results.complete:
            (self.folder / SELECTION).unlink(missing_ok=True)
        # Rewriting the file for every cell would take quadratic time; the journal covers the gap.
        self._next_save = time.monotonic() + 50 * (time.monotonic() - started)
