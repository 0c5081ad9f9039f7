"""The `explain` command: from a set-up or a traceback to its cause and the way out."""

import argparse
import codecs
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from qfsdp_matrix.analysis import stacks, words
from qfsdp_matrix.analysis.matching import matching
from qfsdp_matrix.commands import recorded_runs
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.report import explanation
from qfsdp_matrix.report.text import printable
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell, Results

MAX_PASTE_BYTES = 8 * 2**20


def main(args: argparse.Namespace) -> int:
    if bool(args.prefix) == bool(args.error):
        raise UsageError("give either a set-up, such as bitsandbytes/nf4, or --error FILE")
    if args.error:
        answer, is_known = of_error(_read(args.error), args.results)
        print(answer)
        return int(not is_known)
    typed, runs = " ".join(args.prefix), recorded_runs.load(args.results)
    run, cells = _selected(typed, runs)
    print(explanation.of_cells(typed, cells, _source(args.results, run, runs, cells)))
    return 0


def of_error(log: str, results: list[Path] | None) -> tuple[str, bool]:
    """What to say of a traceback, and whether it is a known one."""
    runs = recorded_runs.load(results)
    found = matching(log, runs)
    if not (found and found[0].sure):
        return explanation.of_no_match(found), False
    cells = [match.finding.example for match in found]
    return explanation.of_matches(found, _source(results, found[0].run, runs, cells)), True


def _source(
    given: list[Path] | None, run: Results, runs: list[Results], cells: list[Cell]
) -> explanation.Source:
    differ = recorded_runs.against_installed(stacks.versions(run, cells))
    return explanation.Source("these results" if given else "the recorded run", run, runs, differ)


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
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError("the traceback is UTF-16 text; save it as UTF-8")
    text = printable("\n".join(data.decode("utf-8-sig", errors="replace").splitlines()))
    if not text.strip():
        raise UsageError("the traceback is empty")
    return text


def _selected(prefix: str, runs: Sequence[Results]) -> tuple[Results, list[Cell]]:
    prefix = prefix.strip().removeprefix("#")
    for select, run in product((ids.select, words.select), runs):
        by_id = {cell.id: cell for cell in run.cells}
        if chosen := select(prefix, by_id):
            return run, [by_id[cell_id] for cell_id in chosen]
    raise unknown("id prefix or word", prefix, ids.prefixes((c.id for c in runs[0].cells), prefix))
