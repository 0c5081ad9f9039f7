"""What `recommend` prints."""

from collections.abc import Sequence
from typing import Any

from qfsdp_matrix.analysis import caveats, stacks, works
from qfsdp_matrix.analysis.recommending import Wish
from qfsdp_matrix.analysis.table import Table
from qfsdp_matrix.analysis.works import Answer, Assessment
from qfsdp_matrix.report import text
from qfsdp_matrix.report.answers import rows, scripts
from qfsdp_matrix.report.text import plural, printable, stack_line, unfinished
from qfsdp_matrix.results import ids

Entry = dict[str, Any]

_MOST_LISTED = 5
_NO_CODE = "# This run's file holds no code for it. A run by this release does.\n"
_SAID = {
    "pass": "works",
    "wrong": "WRONG with no error",
    "error": "raises an error",
    "crash": "crashes",
    "hang": "hangs",
    "unsupported": "is refused",
    "untested": "not established",
}


def _said(answer: Answer) -> str:
    """With the check that failed, or the reason that one did not run."""
    word, cell = _SAID[answer.status], answer.cell
    if cell is None:
        return word if answer.works else f"{word} (not all of its checks ran)"
    reason = cell.check if answer.fails else cell.message.partition("\n")[0][:90] or cell.check
    return f"{word} ({reason})"


def entry(each: Assessment, purpose: str, table: Table, tables: Sequence[Table]) -> Entry:
    """All that is said of one set-up, as plain data."""
    key, roles, run, own = works.key(each.case), each.roles, table.results, table.assessments
    elsewhere = [(t.results, t.assessments[key]) for t in tables if key in t.assessments]

    def stacks_where(test: str) -> list[str]:
        fit = (pair for pair in elsewhere if getattr(pair[1].answers.get(purpose), test, False))
        return list(dict.fromkeys(stack_line(other, there.cells) for other, there in fit))

    framed = ids.combined({*key.scenarios, roles.framework} - {roles.scenario})
    framework = own.get(works.in_scenario(key, framed))
    return {
        "case": each.case.id,
        "share_of_float_bytes": each.share and round(each.share, 3),
        "saves_memory": each.saves_memory,
        "quantization_error": each.metric("quantization_error"),
        "uses": {use: _said(answer) for use, answer in each.answers.items()},
        "warnings": [*filter(None, [caveats.silent(each)]), *caveats.of_cells(each.cells, run)],
        "device": text.device_name(run.environment),
        "versions": stacks.versions(run, each.cells),
        "seen_on": stacks_where("works"),
        "fails_on": stacks_where("fails"),
        "with_framework": _said(framework.answers[purpose])
        if framework and framework is not each
        else None,
        "code": run.snippets.get(each.case.id),
        "script": scripts.for_setup(each, purpose, own),
    }


def described(found: list[Assessment], entries: list[Entry], table: Table, only: str | None) -> str:
    """Each one's row and code or, with `only`, the first with that kind of code if it has it."""
    lead = "Silently wrong, as all that fit are. The least harmful" if found[0].faults else "Best"
    if only:
        rest = f"\n\n--all lists {len(found) - 1} more, and --like picks a format." * bool(
            found[1:]
        )
        return _plainly(lead, found[0], entries[0], table, only) + rest
    return "\n\n".join(
        _plainly(f"{number}. {each.case.id}", each, said, table, "code")
        for number, (each, said) in enumerate(zip(found, entries, strict=True), 1)
    )


def _plainly(lead: str, each: Assessment, said: Entry, table: Table, kind: str) -> str:
    run, row = table.results, table.row(table.setup_of(each.case))
    memory = f"{each.share:.0%} of float's bytes" if each.share else "not measured"
    lines = [
        f"{lead}: {row.setup.name}{', with fix' if each.is_fixed else ''}",
        "",
        rows.grid([row], table),
        "",
        f"Memory: {memory}{', so it saves none' if each.share and not each.saves_memory else ''}.",
        *rows.limits([row], table),
        f"Tested on {stack_line(run, each.cells)}. {unfinished(run)}".strip(),
        *(f"It fails on {stack}." for stack in said["fails_on"]),
    ]
    if each.is_fixed:
        lines.append(f"The code below calls shardable itself. For code of your own:  {rows.FIX}")
    code = said[kind] or said["code"] or _NO_CODE
    return printable("\n".join([*lines, "", "```python", f"{code}```"]))


def nothing(wish: Wish, table: Table) -> str:
    """The rows that were asked for. Each says why, and names the nearest set-up that works."""
    asked = [each for each in table.assessments.values() if wish.covers(each)]
    if not asked:
        return f"Not established: no set-up of that kind was run for {wish.purpose}."
    is_told = all(each.answers[wish.purpose].status != "untested" for each in asked)
    lead = "Nothing works" if is_told else "Not established: nothing is known to work"
    heading = f"{lead} for {wish.purpose}, of {plural(len(asked), 'set-up')} like that."
    setups = list(dict.fromkeys(table.setup_of(each.case) for each in asked))
    grid = rows.grid([table.row(setup) for setup in setups[:_MOST_LISTED]], table)
    return f"{heading} {unfinished(table.results)}".strip() + f"\n\n{grid}"
