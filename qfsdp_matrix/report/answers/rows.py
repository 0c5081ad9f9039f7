"""Rows of the table, as text and as JSON."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.advice import Advice, Adviser
from qfsdp_matrix.analysis.questions import VERDICTS, Reply
from qfsdp_matrix.analysis.table import (
    COLUMNS,
    MARKS,
    NOT_RUN,
    SILENT,
    WORKS,
    Mark,
    Marks,
    Row,
    Table,
    worst,
)
from qfsdp_matrix.report.text import plural, printable, stack_line, unfinished

FIX = "qfsdp-matrix fix -- YOUR COMMAND"
AUDIT = "qfsdp-matrix audit -- YOUR COMMAND"
EXAMPLES = ("QLoRA FSDP2", "8bit LoRA FSDP1", "can I resume a load_in_4bit run?", "fp8 training")
MOST_ROWS = 10
_WIDTH = 110


def answer(reply: Reply, table: Table, every_row: bool) -> str:
    """The headline, which speaks for every row, and then the first few formats."""
    question = reply.question
    lines = [f"Matched: {', '.join(word.say for word in question.words) or 'nothing'}."]
    if question.not_understood:
        lines.append(
            f"Not understood, so not taken into account: {', '.join(question.not_understood)}."
        )
    remarks = [word.remark for word in question.words if word.remark]
    if not question.words:
        examples = [f"  qfsdp-matrix explain '{text}'" for text in EXAMPLES]
        lines += [
            "",
            "It answers such questions as:",
            *examples,
            "  qfsdp-matrix explain --error FILE",
        ]
    elif not reply.rows:
        what = words.listed(reply.untested) or "that combination"
        lines += ["", f"No verdict, since this was not tested: {what}.", *remarks]
        lines += ["To find out, watch your own job. If its weights are frozen, try fix too:"]
        lines += [f"  {AUDIT}", f"  {FIX}"]
    else:
        lines += ["", *headline(reply), *remarks]
        return f"{_wrapped(lines)}\n\n{with_notes(reply, table, every_row)}"
    return _wrapped(lines)


def headline(reply: Reply) -> list[str]:
    counts = ", ".join(f"{count} {kind}" for kind, count in reply.counts.items())
    lines = [f"{VERDICTS[reply.verdict]} Of {plural(len(reply.rows), 'set-up')}: {counts}."]
    if others := reply.red_in_another_use:
        lines[0] += f" Working, but failing in another use: {len(others)}."
    if mended := reply.with_fix(WORKS):
        left = sum(worst(row.fixed).is_red for row in mended)
        but = f" ({left} still failing in another use)" if left else ""
        untried = f" Not run with fix: {n}." if (n := len(reply.with_fix(NOT_RUN))) else ""
        lines += [f"Working with fix: {len(mended)}{but}.{untried}", f"  {FIX}"]
    elif reply.verdict != "works":
        lines.append(f"To check your own job:  {AUDIT}")
    return lines


def with_notes(reply: Reply, table: Table, every_row: bool) -> str:
    """Whole formats, as many as fit a screen or two, with what holds for all of them."""
    shown: list[Row] = []
    for _, group in groupby(reply.rows, lambda row: row.setup.recipe):
        own = list(group)
        if shown and not every_row and len(shown) + len(own) > MOST_ROWS:
            break
        shown += own
    has_adapters = any("adapters" in row.marks for row in shown)
    notes = ["Adapters means resuming from the saved LoRA adapters alone."] if has_adapters else []
    if rest := dict.fromkeys(row.setup.recipe for row in reply.rows[len(shown) :]):
        libraries = words.listed(list(dict.fromkeys(name.partition("/")[0] for name in rest)))
        notes.append(
            f"And {plural(len(rest), 'more format')}, of {libraries}: name one, or add --all."
        )
    adviser = Adviser(table)
    places = words.most_used_first(row.setup.recipe for row in shown)
    most_used = sorted(shown, key=lambda row: places.index(row.setup.recipe))
    if advised := next((advice for row in most_used for advice in adviser.of(row)), None):
        notes.append(f"For code:  {_command(advised, reply)}")
    marks = (mark for row in shown for mark in (*row.marks.values(), *row.fixed.values()))
    stack = stack_line(table.results, [mark.cell for mark in marks if mark.cell])
    notes += [*limits(shown, table), f"Tested on {stack}. {unfinished(table.results)}"]
    return f"{grid(shown, table, reply.question.columns)}\n\n{_wrapped(notes)}"


def limits(rows: Sequence[Row], table: Table) -> list[str]:
    return list(dict.fromkeys(f"Note: {text}." for row in rows for text in table.limits(row)))


def grid(rows: Sequence[Row], table: Table, asked: Sequence[str] = tuple(COLUMNS)) -> str:
    """A line of marks for each row, and under it the words that the row before did not have."""
    columns = [column for column in COLUMNS if any(column in row.marks for row in rows)]
    alike = all(worst(r.marks, ["infers"]).word == r.marks["trains"].word for r in rows)
    if alike and "infers" in columns and ("infers" not in asked or len(asked) == len(COLUMNS)):
        columns.remove("infers")  # it would repeat its neighbour, and the lines are long
    cells = [["", *map(str.capitalize, columns), "With fix"]]
    for row in rows:
        marks = [row.marks[column].word if column in row.marks else "-" for column in columns]
        label = f"  {row.setup.fsdp.upper()}, {words.for_scenario(row.setup.way)}"
        cells.append([label, *marks, with_fix(row)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *marked = ("  ".join(map(str.ljust, own, widths)).rstrip() for own in cells)
    lines, adviser, title, said = [heading], Adviser(table), "", list[str]()
    shared = frozenset.intersection(*(row.setup.options for row in rows))
    if shared:
        lines.insert(0, f"With {words.for_scenario('+'.join(sorted(shared)))}:")
    for row, line in zip(rows, marked, strict=True):
        options = [words.for_scenario(name) for name in sorted(row.setup.options - shared)]
        name = " + ".join([words.for_recipe(row.setup.recipe), *options])
        if name != title:
            lines.append(name)
            title, said = name, []
        before, said = said, list(_sentences(row, table, adviser, asked))
        new = " ".join(sentence for sentence in said if sentence not in before)
        lines += [
            line,
            *textwrap.wrap(new, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
    return printable("\n".join(lines))


def with_fix(row: Row) -> str:
    """One mark for all of the columns, or the only column that it leaves."""
    left = [column for column, mark in row.fixed.items() if not mark.works]
    if len(left) == 1:
        return f"all but {left[0]}"
    return worst(row.fixed).word if row.fixed else "-"


def reason(marks: Marks, asked: Sequence[str]) -> Mark:
    """The first red mark that was asked about, or else any that does not work."""
    in_order = (marks[column] for column in (*asked, *marks) if column in marks)
    return next((mark for mark in in_order if mark.is_red), worst(marks))


def _sentences(row: Row, table: Table, adviser: Adviser, asked: Sequence[str]) -> Iterator[str]:
    first, bad, left = reason(row.marks, asked), worst(row.marks), worst(row.fixed)
    if first.seen_in:
        yield f"Not run like this; seen in a simpler set-up ({first.seen_in.how})."
    yield first.why
    if MARKS[bad.word] == SILENT and bad.why != first.why:
        yield bad.why
    if left.is_red and left.why != first.why:
        yield f"Still with fix: {left.why}"
    if not (bad.works or left.works):  # or the marks say it all
        yield from (advice.text for advice in adviser.of(row))
    yield from table.worse_with(row)


def _command(advice: Advice, reply: Reply) -> str:
    evidence = advice.evidence
    purpose = "inference" if reply.question.columns == ["shards", "infers"] else evidence.learning
    case, like = evidence.case, words.setting(evidence.cells[0].recipe_id)
    asked = ["--for", purpose, "--backend", case.backend, "--fsdp", case.fsdp or "", "--like", like]
    return shlex.join(["qfsdp-matrix", "recommend", *asked])


def _wrapped(lines: list[str]) -> str:
    """A line with a command stays whole, to be copied."""
    wrapper = textwrap.TextWrapper(_WIDTH, "", "  ", break_long_words=False, break_on_hyphens=False)
    return printable("\n".join(t if "  qfsdp-matrix " in t else wrapper.fill(t) for t in lines))


def as_json(reply: Reply, table: Table) -> dict[str, Any]:
    adviser = Adviser(table)

    def marks(own: Marks) -> dict[str, str]:
        return {column: mark.word for column, mark in own.items()}

    rows = [
        {
            "format": words.for_recipe(row.setup.recipe),
            "recipe": row.setup.recipe,
            "fsdp": row.setup.fsdp,
            "way": row.setup.way,
            "options": sorted(row.setup.options),
            "marks": marks(row.marks),
            "with_fix": marks(row.fixed),
            "why": reason(row.marks, reply.question.columns).why,
            "advice": [{"text": a.text, "case": a.evidence.case.id} for a in adviser.of(row)],
            "worse_with": table.worse_with(row),
            "limits": table.limits(row),
            "cells": {column: mark.cell.id for column, mark in row.marks.items() if mark.cell},
        }
        for row in reply.rows
    ]
    return {
        "verdict": reply.verdict,
        "not_understood": reply.question.not_understood,
        "not_tested": reply.untested,
        "remarks": [word.remark for word in reply.question.words if word.remark],
        "rows": rows,
    }
