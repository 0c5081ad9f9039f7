"""The `audit` command: runs the user's job, and reports on what its ranks wrote down."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from qfsdp_matrix.audit import job, text, verdicts
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.report.text import printable

DEFAULT_FOLDER = Path("qfsdp-audit")


def main(args: argparse.Namespace) -> int:
    command = args.job[1:] if args.job[:1] == ["--"] else args.job
    folder = args.out or DEFAULT_FOLDER
    if not command:
        return _report_again(folder, was_named=args.out is not None)
    if shutil.which(command[0]) is None:
        raise UsageError(f"cannot run {command[0]!r}: there is no such program")
    folder.mkdir(parents=True, exist_ok=True)
    _read(folder)  # refuses files of those names that are not ours, before they are removed
    for earlier in verdicts.rank_files(folder):
        earlier.unlink()

    early = _EarlyReport(folder)
    status, errors = job.run(command, folder, args.steps, early.print_once_all_are_watched)
    audit = _audit(folder, _read(folder), status)
    print(printable(text.report(audit)))
    if status:
        print(f"The job ended with status {status}.")
        _explain(errors)
    print(f"The report is in {folder / 'audit.json'}. It holds no weights and no data.")
    return _exit_code(audit)


def _report_again(folder: Path, was_named: bool) -> int:
    if not was_named:
        raise UsageError("give the job after --, as in: audit -- torchrun train.py")
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}; name the one that the ranks wrote to")
    records, stored = _read(folder), folder / "audit.json"
    times = (path.stat().st_mtime_ns for path in verdicts.rank_files(folder))
    if stored.exists() and stored.stat().st_mtime_ns > max(times, default=-1):
        audit = _stored(stored)
    else:
        audit = _audit(folder, records, None)
    print(printable(text.report(audit)))
    return _exit_code(audit)


def _stored(path: Path) -> dict[str, Any]:
    try:
        audit: dict[str, Any] = json.loads(path.read_bytes())
        if audit["format"] != verdicts.FORMAT:
            raise UsageError(f"{path} has format {audit['format']}; upgrade qfsdp-matrix")
        text.report(audit)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is not an audit's report") from None
    return audit


def _read(folder: Path) -> list[verdicts.Record]:
    try:
        return verdicts.read_ranks(folder)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _audit(folder: Path, records: list[verdicts.Record], status: int | None) -> dict[str, Any]:
    audit = verdicts.judge(records) | {"job_status": status}
    text.advise(audit)
    (folder / "audit.json").write_text(json.dumps(audit, indent=2) + "\n")
    return audit


def _exit_code(audit: dict[str, Any]) -> int:
    if any(check["status"] == "fail" for check in audit["checks"].values()):
        return 1
    return 3 if audit["job_status"] or not audit["steps"] else 0


class _EarlyReport:
    def __init__(self, folder: Path) -> None:
        self._folder, self._is_printed = folder, False
        self._looked_at: list[int] = []

    def print_once_all_are_watched(self) -> None:
        if self._is_printed:
            return
        try:
            times = sorted(path.stat().st_mtime_ns for path in verdicts.rank_files(self._folder))
            if times == self._looked_at:
                return
            self._looked_at, records = times, verdicts.read_ranks(self._folder)
            if sum(record["done"] for record in records) == records[0]["world"]:
                self._is_printed = True
                report = printable(text.report(_audit(self._folder, records, None)))
                print(f"\n{report}", flush=True)  # on a line of its own, below a progress bar
        except (OSError, ValueError) as error:  # nothing of ours may end the job
            self._is_printed = True
            print(f"qfsdp-matrix: no report until the job ends: {error}", file=sys.stderr)


def _explain(errors: str) -> None:
    if "Traceback" in errors or "Signal" in errors:
        from qfsdp_matrix.commands import explain

        print(explain.of_error(printable("\n".join(errors.splitlines())), None)[0])
