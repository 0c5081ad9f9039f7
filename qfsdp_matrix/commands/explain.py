"""The `explain` command: from a set-up or a traceback to its cause and the way out."""

import argparse
import codecs
import sys
from pathlib import Path

from qfsdp_matrix.analysis import matching, questions, stacks, works
from qfsdp_matrix.analysis.questions import Question
from qfsdp_matrix.commands import recorded_runs
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.report import answer, explanation
from qfsdp_matrix.report.text import printable
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell, Results

MAX_PASTE_BYTES = 8 * 2**20
_NOT_SHARDED = "No sharded model of it ran, so nothing is established."


def main(args: argparse.Namespace) -> int:
    if bool(args.prefix) == bool(args.error):
        raise UsageError("give either a question, such as QLoRA FSDP2, or --error FILE")
    if args.error:
        text, is_known = of_error(_read(args.error), args.results)
        print(text)
        return int(not is_known)
    typed = " ".join(args.prefix).strip().removeprefix("#")
    if len(typed) > questions.LONGEST:
        raise UsageError(
            f"the question is over {questions.LONGEST} characters; a log goes to --error"
        )
    runs = recorded_runs.load(args.results)
    if "/" in typed:
        for run in runs:
            by_id = {cell.id: cell for cell in run.cells}
            if cells := [by_id[cell_id] for cell_id in ids.select(typed, by_id)]:
                print(_verdict(questions.about(cells, run), run) or _NOT_SHARDED, end="\n\n")
                print(explanation.of_cells(typed, cells, _source(args.results, run, runs, cells)))
                return 0
    return _of_question(typed, runs, args)


def _of_question(typed: str, runs: list[Results], args: argparse.Namespace) -> int:
    question = questions.understand(typed, runs)
    backends = {cell.backend for cell in runs[0].cells}
    if question.aside and " " not in typed and typed.split("/")[0] in backends:
        nearest = ids.prefixes((cell.id for cell in runs[0].cells), typed)
        raise unknown("id prefix", typed, nearest)
    print(printable(answer.understood(question)), end="\n\n")
    for run in runs if question.words and not question.untested else []:
        verdict, cells = _verdict(question, run), _cells(question, run)
        only_ops = cells and not any(cell.fsdp for cell in cells)
        if verdict or only_ops:
            source = _source(args.results, run, runs, cells)
            if (args.all or question.values("check") or only_ops) and cells:
                print(verdict or _NOT_SHARDED, end="\n\n")
                print(explanation.of_cells(typed, cells, source))
            else:
                print("\n".join(filter(None, [verdict, source.differences])))
            return 0
    print(printable(answer.without_a_verdict(question)))
    return 1


def _verdict(question: Question, run: Results) -> str:
    every = works.assess(run)
    found = answer.fitting(question, every)
    return printable(answer.text(question, found, run, every)) if found else ""


def _cells(question: Question, run: Results) -> list[Cell]:
    recipes, scenarios = {*question.recipes}, {*question.values("scenario")}
    wanted = {kind: question.values(kind) for kind in ("fsdp", "order", "check")}
    return [
        cell
        for cell in run.cells
        if f"{cell.backend}/{cell.recipe}" in recipes
        if not scenarios or not scenarios.isdisjoint(cell.case.scenarios)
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
