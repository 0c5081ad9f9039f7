"""What `recommend` prints."""

from collections.abc import Sequence
from typing import Any

from qfsdp_matrix.analysis import caveats, recommending, stacks, works
from qfsdp_matrix.analysis.recommending import Wish
from qfsdp_matrix.analysis.table import Table
from qfsdp_matrix.analysis.works import Answer, Assessment
from qfsdp_matrix.report import text
from qfsdp_matrix.report.answers import rows, scripts
from qfsdp_matrix.report.text import plural, printable, stack_line, unfinished
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Results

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


def entry(each: Assessment, purpose: str, table: Table, tables: Sequence[Table]) -> dict[str, Any]:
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


def best(found: list[Assessment], wish: Wish, table: Table, plain_torch: bool) -> str:
    """The first in plain words, with its code. A silent fault is its headline."""
    lead = "Silently wrong, as all that fit are. The least harmful" if found[0].faults else "Best"
    parts = [_plainly(lead, found[0], wish, table, plain_torch)]
    if found[1:]:
        parts.append(f"--all lists {len(found) - 1} more, and --like picks a format.")
    return printable("\n\n".join(parts))


def _plainly(lead: str, each: Assessment, wish: Wish, table: Table, plain_torch: bool) -> str:
    run, row = table.results, table.row(table.setup_of(each.case))
    script = None if plain_torch else scripts.for_setup(each, wish.purpose, table.assessments)
    lines = [
        f"{lead}: {row.setup.name}{', with fix' if each.is_fixed else ''}",
        "",
        rows.grid([row], table),
        "",
        f"Memory: {_memory(each.share, each.saves_memory)}.",
        *rows.limits([row], table),
        f"Tested on {stack_line(run, each.cells)}. {unfinished(run)}".strip(),
    ]
    if each.is_fixed:
        lines.append(f"The code below calls shardable itself. For code of your own:  {rows.FIX}")
    code = script or run.snippets.get(each.case.id) or _NO_CODE
    return "\n".join([*lines, "", "```python", f"{code}```"])


def _memory(share: float | None, saves: bool) -> str:
    if not share:
        return "not measured"
    return f"{share:.0%} of float's bytes" + ", so it saves none" * (not saves)


def as_list(entries: list[dict[str, Any]], wish: Wish, run: Results) -> str:
    count = f"{plural(len(entries), 'set-up')} work{'s' * (len(entries) == 1)}"
    parts = [f"{count} for {wish.purpose}, best first. {unfinished(run)}".strip()]
    parts += [f"{number}. {_described(each, run)}" for number, each in enumerate(entries, 1)]
    return printable("\n\n".join(parts))


def _described(each: dict[str, Any], run: Results) -> str:
    share, error, uses = each["share_of_float_bytes"], each["quantization_error"], each["uses"]
    distance = "not measured" if error is None else f"{error:.2%} from the float model's output"
    framework = run.run.roles.framework
    facts = [
        ("memory", _memory(share, each["saves_memory"])),
        ("error", distance),
        ("saving", uses[works.SAVING]),
        ("adapters", (said := uses.get(works.ADAPTERS)) and f"saving them alone {said}"),
        *(("warning", line) for line in each["warnings"]),
        *(("seen on", line) for line in each["seen_on"]),
        *(("fails on", line) for line in each["fails_on"]),
        (framework, (said := each["with_framework"]) and f"{said}; see --scenario {framework}"),
    ]
    lines = [each["case"], *(f"   {label + ':':<12}{line}" for label, line in facts if line)]
    return "\n".join([*lines, "", "```python", f"{each['code'] or _NO_CODE}```"])


def nothing(wish: Wish, tables: Sequence[Table], plain_torch: bool) -> str:
    """Why nothing works, and the nearest thing that does."""
    covering = (table for table in tables if any(map(wish.covers, table.assessments.values())))
    table = next(covering, tables[0])
    run, assessments = table.results, list(table.assessments.values())
    asked = [each for each in assessments if wish.covers(each)]
    answers = (each.answers[wish.purpose] for each in asked)
    unsure = [answer for answer in answers if not (answer.works or answer.fails)]
    if not asked:
        heading = f"Not established: no set-up of that kind was run for {wish.purpose}."
    elif unsure:
        heading = (
            f"Not established: nothing is known to work for {wish.purpose}, and"
            f" {len(unsure)} of {plural(len(asked), 'set-up')} could not be told."
        )
    else:
        heading = f"Nothing works for {wish.purpose}, of {plural(len(asked), 'set-up')} like that."
    lines = [f"{heading} {unfinished(run)}".strip()]
    if setups := list(dict.fromkeys(table.setup_of(each.case) for each in asked)):
        lines += ["", rows.grid([table.row(setup) for setup in setups[:_MOST_LISTED]], table)]
    if near := recommending.nearest(wish, assessments, run.run.roles):
        lines += ["", _plainly("The nearest that works", near, wish, table, plain_torch)]
    return printable("\n".join(lines))
