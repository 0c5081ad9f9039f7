"""The `explain` command: from a set-up or a traceback to its cause and the way out."""

import argparse
import codecs
import json
import sys
from pathlib import Path

from qfsdp_matrix.analysis import matching, questions, stacks, words
from qfsdp_matrix.analysis.questions import Question, Reply
from qfsdp_matrix.analysis.table import PLAIN, Table
from qfsdp_matrix.commands import recorded_runs
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.report.answers import explanation, rows
from qfsdp_matrix.report.text import printable
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell, Results

MAX_PASTE_BYTES = 8 * 2**20
_NOT_SHARDED = "No sharded model of it ran, so nothing is established."


def main(args: argparse.Namespace) -> int:
    if bool(args.prefix) == bool(args.error):
        raise UsageError("give either a question, such as QLoRA FSDP2, or --error FILE")
    if args.error:
        if args.format == "json":
            raise UsageError("--format json is for a question or an id, and not for --error")
        text, is_known = of_error(_read(args.error), args.results)
        print(text)
        return int(not is_known)
    typed = " ".join(args.prefix).strip().removeprefix("#")
    if len(typed) > questions.LONGEST:
        raise UsageError(
            f"the question is over {questions.LONGEST} characters; a log goes to --error"
        )
    runs = recorded_runs.load(args.results)
    for run in runs if "/" in typed else ():
        by_id = {cell.id: cell for cell in run.cells}
        if cells := [by_id[cell_id] for cell_id in ids.select(typed, by_id)]:
            return _of_cells(typed, cells, Table(run), runs, args)
    question = questions.understand(typed, words.spellings(runs))
    backends = {cell.backend for cell in runs[0].cells}
    if question.not_understood and " " not in typed and typed.split("/")[0] in backends:
        raise unknown("id prefix", typed, ids.prefixes((c.id for c in runs[0].cells), typed))
    return _of_question(typed, question, runs, args)


def _of_cells(
    typed: str, cells: list[Cell], table: Table, runs: list[Results], args: argparse.Namespace
) -> int:
    """The rows of the cells that have the fewest options, and then the evidence of all."""
    setups = dict.fromkeys(table.setup_of(case) for case in {c.case: 0 for c in cells if c.fsdp})
    fewest = min((len(setup.options) for setup in setups), default=0)
    own = [table.row(setup) for setup in setups if len(setup.options) == fewest]
    reply = questions.in_order(Question(), own)
    if args.format == "json":
        print(json.dumps(rows.as_json(reply, table), indent=2))
        return 0
    print(rows.with_notes(reply, table, args.all) if own else _NOT_SHARDED, end="\n\n")
    print(explanation.of_cells(typed, cells, _source(args.results, table.results, runs, cells)))
    return 0


def _of_question(
    typed: str, question: Question, runs: list[Results], args: argparse.Namespace
) -> int:
    reply, table = _first_reply(question, runs)
    if args.format == "json":
        print(json.dumps(rows.as_json(reply, table), indent=2))
        return int(reply.verdict == "not_tested")
    cells = _cells(question, table.results)
    source = _source(args.results, table.results, runs, cells)
    only_ops = cells and not any(cell.fsdp for cell in cells)
    if (
        only_ops
        and question.words
        and not (question.not_understood or question.of_kind("untested"))
    ):
        print("\n\n".join([_NOT_SHARDED, explanation.of_cells(typed, cells, source)]))
        return 0
    print(rows.answer(reply, table, args.all))
    if reply.rows and cells and (args.all or question.values("check")):
        print(f"\n{explanation.of_cells(typed, cells, source)}")
    elif reply.rows and source.differences:
        print(source.differences)
    return int(reply.verdict == "not_tested")


def _first_reply(question: Question, runs: list[Results]) -> tuple[Reply, Table]:
    """From the first run that has a verdict, or else from the first run."""
    replies = []
    for table in map(Table, runs):
        replies.append((questions.reply(question, table), table))
        if replies[-1][0].verdict != "not_tested":
            return replies[-1]
    return replies[0]


def _cells(question: Question, run: Results) -> list[Cell]:
    recipes = {*question.recipes(dict.fromkeys(cell.recipe_id for cell in run.cells))}
    names = {*question.values("option"), *question.values("way")} - {PLAIN}
    wanted = {kind: question.values(kind) for kind in ("fsdp", "check")}
    return [
        cell
        for cell in run.cells
        if cell.recipe_id in recipes
        if not names or not names.isdisjoint([cell.order, *(cell.scenario or "").split("+")])
        if all(getattr(cell, kind) in values for kind, values in wanted.items() if values)
    ]


def of_error(log: str, results: list[Path] | None) -> tuple[str, bool]:
    """What to say of a traceback, and whether it is a known one."""
    if errors := matching.without_a_cell(log):
        return explanation.of_known_errors(errors), True
    runs = recorded_runs.load(results)
    found = matching.matching(log, runs)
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
