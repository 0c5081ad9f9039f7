"""The `explain` command: from a set-up or a traceback to its cause and the way out."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from qfsdp_matrix.analysis.matching import matching
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.report import explanation
from qfsdp_matrix.report.text import printable
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import Cell, Results

MAX_PASTE_BYTES = 8 * 2**20
_RECORDED = Path(__file__).parent.with_name("recorded")


def main(args: argparse.Namespace) -> int:
    """The first run gives the answer; the others tell which versions are affected."""
    paste = printable(_read(args.error)) if args.error else ""
    sweep = sorted(_RECORDED.glob("sweep/*.json"))
    paths = args.results or [_RECORDED / "full.json", *sweep, _RECORDED / "gpu.json"]
    runs = [files.load(path) for path in paths]
    origin = "these results" if args.results else "the recorded run"
    if not args.error:
        run, cells = _selected(args.prefix or "", runs)
        print(explanation.of_cells(args.prefix or "", cells, origin, run, runs))
        return 0
    matched = ((run, matching(paste, run)) for run in runs)
    run, found = next((match for match in matched if match[1]), (runs[0], []))
    print(explanation.of_matches(found, origin, run, runs))
    return int(not found)


def _read(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(MAX_PASTE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read {name}: {error.strerror}; --error takes a file, or -"
        ) from None
    if len(data) > MAX_PASTE_BYTES:
        raise UsageError(f"the log is over {MAX_PASTE_BYTES >> 20} MiB; give only the traceback")
    if b"\0" in data:
        raise UsageError("the traceback is not UTF-8 text (UTF-16, perhaps); save it as UTF-8")
    if not data.strip():
        raise UsageError("the traceback is empty")
    return data.decode("utf-8-sig", errors="replace")


def _selected(prefix: str, runs: Sequence[Results]) -> tuple[Results, list[Cell]]:
    prefix = prefix.strip().removeprefix("#")
    for run in runs:
        by_id = {cell.id: cell for cell in run.cells}
        if chosen := ids.select(prefix, by_id):
            return run, [by_id[cell_id] for cell_id in chosen]
    raise unknown("id prefix", prefix, ids.prefixes((c.id for c in runs[0].cells), prefix))
