"""What `recommend` prints."""

import json
from collections.abc import Sequence
from typing import Any

from qfsdp_matrix.analysis import caveats, recommending, stacks, works
from qfsdp_matrix.analysis.recommending import Wish
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.report import verdicts
from qfsdp_matrix.report.text import device_name, plural, printable, stack_line, unfinished
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Results
from qfsdp_matrix.results.ids import Case

Assessed = tuple[Results, dict[Case, Assessment]]
IN_FULL = 3
_NO_CODE = "# This run's file holds no code for it. A run by this release does.\n"


def entry(each: Assessment, purpose: str, run: Results, runs: Sequence[Assessed]) -> dict[str, Any]:
    """All that is said of one set-up, as plain data."""
    key, roles = works.key(each.case), each.roles
    elsewhere = [(other, every[key]) for other, every in runs if key in every]

    def stacks_where(test: str) -> list[str]:
        fit = (pair for pair in elsewhere if getattr(pair[1].answers.get(purpose), test, False))
        return list(dict.fromkeys(stack_line(other, there.cells) for other, there in fit))

    framed = ids.combined({*key.scenarios, roles.framework} - {roles.scenario})
    own = next(every for other, every in runs if other is run)
    framework = own.get(Case(key.backend, key.recipe, key.fsdp, key.order, framed))
    return {
        "case": each.case.id,
        "share_of_float_bytes": each.share and round(each.share, 3),
        "saves_memory": each.saves_memory,
        "quantization_error": each.metric("quantization_error"),
        "uses": {use: verdicts.said(answer) for use, answer in each.answers.items()},
        "warnings": caveats.warnings(each, run),
        "device": device_name(run.environment),
        "versions": stacks.versions(run, each.cells),
        "seen_on": stacks_where("works"),
        "fails_on": stacks_where("fails"),
        "with_framework": verdicts.said(framework.answers[purpose])
        if framework and framework is not each
        else None,
        "code": run.snippets.get(each.case.id),
    }


def as_json(entries: list[dict[str, Any]]) -> str:
    return json.dumps(entries, indent=2)


def as_text(entries: list[dict[str, Any]], wish: Wish, run: Results, in_full: int) -> str:
    count = f"{plural(len(entries), 'set-up')} work{'s' * (len(entries) == 1)}"
    parts = [f"{count} for {wish.purpose}, best first. {unfinished(run)}".strip()]
    for number, each in enumerate(entries, 1):
        parts.append(f"{number}. {_described(each, run, number <= in_full)}")
    if entries[in_full:]:
        parts.append("--all prints the code of each.")
    return printable("\n\n".join(parts))


def _described(each: dict[str, Any], run: Results, in_full: bool) -> str:
    share, error, uses = each["share_of_float_bytes"], each["quantization_error"], each["uses"]
    memory = f"{share:.0%} of float's bytes" if share else "not measured"
    framework = run.run.roles.framework
    rows = [
        ("memory", memory + ", so it saves none" * bool(share and not each["saves_memory"])),
        (
            "error",
            "not measured" if error is None else f"{error:.2%} from the float model's output",
        ),
        ("saving", uses[works.SAVING]),
        ("adapters", (said := uses.get(works.ADAPTERS)) and f"saving them alone {said}"),
        *(("warning", text) for text in each["warnings"]),
        *(("seen on", text) for text in each["seen_on"][: None if in_full else 1]),
        *(("fails on", text) for text in each["fails_on"]),
        (framework, (said := each["with_framework"]) and f"{said}; see --scenario {framework}"),
    ]
    lines = [each["case"], *(f"   {label + ':':<12}{text}" for label, text in rows if text)]
    if in_full:
        lines += ["", "```python", f"{each['code'] or _NO_CODE}```"]
    return "\n".join(lines)


def nothing(wish: Wish, runs: Sequence[Assessed]) -> str:
    """Why nothing works, and the nearest thing that does."""
    covering = (pair for pair in runs if any(map(wish.covers, pair[1].values())))
    run, every = next(covering, runs[0])
    assessments = list(every.values())
    asked = [each for each in assessments if wish.covers(each)]
    unsure = recommending.unestablished(wish, assessments)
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
    lines += [f"  {a.case.id}: {verdicts.said(a.answers[wish.purpose])}" for a in asked[:8]]
    if near := recommending.nearest(wish, assessments, run.run.roles):
        described = _described(entry(near, wish.purpose, run, runs), run, True)
        lines += ["", f"The nearest that works is {described}"]
    return printable("\n".join(lines))
