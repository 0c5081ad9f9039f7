"""What `recommend` prints."""

from collections.abc import Sequence
from typing import Any

from qfsdp_matrix.analysis import caveats, recommending, stacks, words, works
from qfsdp_matrix.analysis.recommending import Wish
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.report import scripts, text, verdicts
from qfsdp_matrix.report.text import labelled, plural, printable, stack_line, unfinished
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Results
from qfsdp_matrix.results.ids import Case

Assessed = tuple[Results, dict[Case, Assessment]]
_MOST_LISTED = 5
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
    framework = own.get(works.in_scenario(key, framed))
    return {
        "case": each.case.id,
        "share_of_float_bytes": each.share and round(each.share, 3),
        "saves_memory": each.saves_memory,
        "quantization_error": each.metric("quantization_error"),
        "uses": {use: verdicts.said(answer) for use, answer in each.answers.items()},
        "warnings": [*filter(None, [caveats.silent(each)]), *caveats.of_cells(each.cells, run)],
        "device": text.device_name(run.environment),
        "versions": stacks.versions(run, each.cells),
        "seen_on": stacks_where("works"),
        "fails_on": stacks_where("fails"),
        "with_framework": verdicts.said(framework.answers[purpose])
        if framework and framework is not each
        else None,
        "code": run.snippets.get(each.case.id),
        "script": scripts.for_setup(each, purpose, own),
    }


def best(found: list[Assessment], wish: Wish, assessed: Assessed, plain_torch: bool) -> str:
    """The first in plain words, with its code. A silent fault is its headline."""
    lead = "Silently wrong, as all that fit are. The least harmful" if found[0].faults else "Best"
    parts = [_plainly(lead, found[0], wish, assessed, plain_torch)]
    if found[1:]:
        parts.append(f"--all lists {len(found) - 1} more, and --like picks a format.")
    return printable("\n\n".join(parts))


def _plainly(lead: str, each: Assessment, wish: Wish, assessed: Assessed, plain_torch: bool) -> str:
    run, every = assessed
    scenario = each.case.scenario or each.roles.scenario
    trials = {scenario: each}
    where = "" if scenario == each.roles.scenario else f", with {words.for_scenario(scenario)}"
    rows = [("", f"{lead}: {verdicts.name(each.case)}{where}")]
    rows += verdicts.rows(trials, [wish.purpose])
    if any(answer.fails for answer in each.answers.values()):
        rows += verdicts.what_to_do(trials, [wish.purpose], run, every)[:1]
    rows += [("Memory", _memory(each.share, each.saves_memory)), *verdicts.beware(trials, run)]
    script = None if plain_torch else scripts.for_setup(each, wish.purpose, every)
    rows.append(("", verdicts.source(each, run)))
    code = script or run.snippets.get(each.case.id) or _NO_CODE
    return f"{labelled(rows)}\n\n```python\n{code}```"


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
    rows = [
        ("memory", _memory(share, each["saves_memory"])),
        ("error", distance),
        ("saving", uses[works.SAVING]),
        ("adapters", (said := uses.get(works.ADAPTERS)) and f"saving them alone {said}"),
        *(("warning", line) for line in each["warnings"]),
        *(("seen on", line) for line in each["seen_on"]),
        *(("fails on", line) for line in each["fails_on"]),
        (framework, (said := each["with_framework"]) and f"{said}; see --scenario {framework}"),
    ]
    lines = [each["case"], *(f"   {label + ':':<12}{line}" for label, line in rows if line)]
    return "\n".join([*lines, "", "```python", f"{each['code'] or _NO_CODE}```"])


def nothing(wish: Wish, runs: Sequence[Assessed], plain_torch: bool) -> str:
    """Why nothing works, and the nearest thing that does."""
    covering = (pair for pair in runs if any(map(wish.covers, pair[1].values())))
    run, every = next(covering, runs[0])
    assessments = list(every.values())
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
    for each in asked[:_MOST_LISTED]:
        answer = each.on_gpus(wish.purpose)
        reason = f". {verdicts.why(answer.cell)}" if answer.cell else ""
        name = verdicts.name(each.case) + ", with shardable" * each.is_cured
        lines.append(f"  {name}: {verdicts.plainly(answer)}{reason}")
    if near := recommending.nearest(wish, assessments, run.run.roles):
        lines += ["", _plainly("The nearest that works", near, wish, (run, every), plain_torch)]
    return printable("\n".join(lines))
