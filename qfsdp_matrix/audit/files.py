"""An audit's folder. Several nodes may share it, so nothing in it is ever deleted."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from .record import FORMAT, Rank

REPORT = "audit.json"
_START = ".started"


def write(path: Path, data: Any, indent: int | None = None) -> None:
    """A reader sees the old file or the new one."""
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    draft.write_text(json.dumps(data, indent=indent) + "\n")
    os.replace(draft, path)


def mark_start(folder: Path) -> None:
    """What was written before now is of an earlier job."""
    write(folder / _START, time.time())


def started(folder: Path) -> float | None:
    return float((folder / _START).read_text()) if (folder / _START).exists() else None


def rank_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("rank-*.json") if path.stem[5:].isdigit()]


def read_ranks(folder: Path) -> list[Rank]:
    """The latest job's. Raises ValueError for a file that no rank has written."""
    records = []
    for path in sorted(rank_files(folder), key=lambda path: path.stat().st_mtime):
        try:
            data = json.loads(path.read_bytes())
            _check_format(path, data["format"])
            records.append(Rank.parse(data))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{path} is not a rank's record; move it out of that folder") from None
    start = started(folder) or 0.0
    # One command may run several jobs, and an earlier one may have had more ranks.
    current = [each for each in records if each.time >= start and each.world == records[-1].world]
    return sorted(current, key=lambda record: record.rank)


def read_report(folder: Path) -> dict[str, Any] | None:
    """Raises ValueError for a file of that name which is someone else's."""
    path = folder / REPORT
    if not path.exists():
        return None
    try:
        audit: dict[str, Any] = json.loads(path.read_bytes())
        _check_format(path, audit["format"])
        if not {"ranks", "steps", "job_status", "checks"} <= audit.keys():
            raise KeyError
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise ValueError(
            f"{path} is not an audit's report; name another folder with --out"
        ) from None
    return audit


def _check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}; upgrade qfsdp-matrix to read it")
