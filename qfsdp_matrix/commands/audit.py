"""The `audit` command: runs the user's job, and reports on what its ranks wrote down."""

import argparse
import shutil
import sys
from pathlib import Path

from qfsdp_matrix.audit import files, job, text, verdicts
from qfsdp_matrix.audit.record import Rank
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
    _read(folder)  # refuses files of our names that are not ours, before they are replaced
    files.mark_start(folder)

    early = _EarlyReport(folder)
    status, errors = job.run(command, folder, args.steps, early.print_once_all_are_watched)
    audit = _judge(folder, _read(folder)[0], status)
    print(printable(text.report(audit)))
    if status:
        print(f"The job ended with status {status}.")
        _explain(errors)
    print(f"The report is in {folder / files.REPORT}. It holds no weights and no data.")
    return verdicts.exit_code(audit)


def _report_again(folder: Path, was_named: bool) -> int:
    if not was_named:
        raise UsageError("give the job after --, as in: audit -- torchrun train.py")
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}; name the one that the ranks wrote to")
    records, audit = _read(folder)
    if (
        audit is not None
        and audit.get("started") != files.started(folder)
        and files.started(folder)
    ):
        audit = None  # it is of an earlier job
    if audit is None or any(record.format > 1 for record in records):
        audit = _judge(folder, records, audit["job_status"] if audit else None)
    print(printable(text.report(audit)))
    return verdicts.exit_code(audit)


def _read(folder: Path) -> tuple[list[Rank], verdicts.Audit | None]:
    try:
        return files.read_ranks(folder), files.read_report(folder)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _judge(
    folder: Path, records: list[Rank], status: int | None, is_running: bool = False
) -> verdicts.Audit:
    audit = verdicts.judge(records, is_running)
    audit |= {"job_status": status, "started": files.started(folder)}
    files.write(folder / files.REPORT, audit, indent=2)
    return audit


class _EarlyReport:
    """Once all ranks have been watched, and again if the job then begins to train."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_over = folder, False
        self._is_printed = False
        self._looked_at: list[int] = []

    def print_once_all_are_watched(self) -> None:
        if self._is_over:
            return
        try:
            times = sorted(path.stat().st_mtime_ns for path in files.rank_files(self._folder))
            if times == self._looked_at:
                return
            self._looked_at, records = times, files.read_ranks(self._folder)
            if not records or sum(record.done for record in records) < records[0].world:
                return
            self._is_over = all(record.optimizer or record.fault for record in records)
            if self._is_over or not self._is_printed:
                self._is_printed = True
                audit = _judge(self._folder, records, None, is_running=True)
                report = printable(text.report(audit))
                print(f"\n{report}", flush=True)  # on a line of its own, below a progress bar
        except (OSError, ValueError) as error:  # nothing of ours may end the job
            self._is_over = True
            print(f"qfsdp-matrix: no report until the job ends: {error}", file=sys.stderr)


def _explain(errors: str) -> None:
    if "Traceback" in errors or "Signal" in errors:
        from qfsdp_matrix.commands import explain

        print(explain.of_error(printable("\n".join(errors.splitlines())), None)[0])
