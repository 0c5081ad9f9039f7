"""A set-up's verdict in a few lines, with no word that only we know."""

import re
import shlex
from collections.abc import Mapping

from qfsdp_matrix.analysis import caveats, words, works
from qfsdp_matrix.analysis.nearest import Neighbours
from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.analysis.works import Answer, Assessment
from qfsdp_matrix.report.text import one_line, stack_line, unfinished
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results
from qfsdp_matrix.results.ids import Case

Row = tuple[str, str]
Trials = Mapping[str, Assessment | None]
"""One set-up in each scenario that was asked about. None where it did not run."""

WORDS = {
    "pass": "works",
    "wrong": "WRONG with no error",
    "error": "raises an error",
    "crash": "crashes",
    "hang": "hangs",
    "unsupported": "is refused",
    "untested": "not established",
}
_PLAINLY = {"pass": "yes", "wrong": "silently wrong", "untested": "not tested"}


def said(answer: Answer) -> str:
    """For JSON and `--all`: with the check that failed, or the reason that one did not run."""
    word, cell = WORDS[answer.status], answer.cell
    if cell is None:
        return word if answer.works else f"{word} (not all of its checks ran)"
    reason = cell.check if answer.fails else cell.message.partition("\n")[0][:90] or cell.check
    return f"{word} ({reason})"


def plainly(answer: Answer) -> str:
    return _PLAINLY.get(answer.status, "no")


def name(case: Case) -> str:
    late = ", quantized once it is sharded" * (case.order == "after")
    return f"{words.for_recipe(case)}, under {(case.fsdp or '').upper()}{late}"


def uses(each: Assessment, purposes: list[str]) -> dict[str, str]:
    """Those to answer for, by their labels."""
    found = {"Loading": works.LOADING}
    serving = each.answers.get("inference")
    if serving and ("inference" in purposes or (serving.fails and each.loading.works)):
        found["Serving"] = "inference"
    found |= {"Training": each.learning, "Saving": works.SAVING}
    return found | ({} if each.claims.trainable else {"Saving adapters": works.ADAPTERS})


def answers(trials: Trials, use: str) -> dict[str, Answer]:
    return {s: each.on_gpus(use) if each else Answer("untested") for s, each in trials.items()}


def worst(trials: Trials, use: str) -> Answer:
    return min(answers(trials, use).values(), key=lambda answer: WORST_FIRST.index(answer.status))


def first_of(trials: Trials) -> Assessment:
    return next(each for each in trials.values() if each)


def rows(trials: Trials, purposes: list[str]) -> list[Row]:
    """Yes or no for each use, and why. The reason for what was asked about comes first."""
    labelled = uses(first_of(trials), purposes)
    found = [(label, _in_each(answers(trials, use))) for label, use in labelled.items()]
    first = sorted(labelled.values(), key=lambda use: use not in purposes)
    failed = [a.cell for use in first for a in answers(trials, use).values() if a.fails and a.cell]
    unsure = [a.cell for use in first if (a := worst(trials, use)).cell]
    if not (reasons := failed or unsure):
        return found
    silent = [cell for cell in failed if cell.status == "wrong"]
    main, *others = dict.fromkeys(map(why, [reasons[0], *silent]))
    return [*found, ("Why", main), *(("And", text) for text in others)]


def _in_each(by_scenario: dict[str, Answer]) -> str:
    plain = {scenario: plainly(answer) for scenario, answer in by_scenario.items()}
    if len({*plain.values()}) == 1:
        return next(iter(plain.values()))
    return "; ".join(f"{text} with {words.for_scenario(s)}" for s, text in plain.items())


def why(cell: Cell) -> str:
    """One sentence."""
    note = note_for(cell)
    text = re.split(r"(?<=\.) ", note.cause)[0] if note else one_line(cell.cause or cell.message)
    whose = f" The fault is {cell.blame}'s, and a float model has it too." * bool(cell.blame)
    return f"{text.rstrip('.') or WORDS[cell.status]}.{whose}"


def cured(trials: Trials, every: dict[Case, Assessment]) -> Trials:
    """With the cure, where that ran in the same scenario. The plain one stands in if none did."""
    first = first_of(trials)
    plain = first.roles.scenario
    found = {s: works.cured(works.in_scenario(first.case, s), every) for s in trials}
    if not any(found.values()):
        found[plain] = works.cured(works.in_scenario(first.case, plain), every)
    return found


def what_to_do(
    trials: Trials, purposes: list[str], run: Results, every: dict[Case, Assessment]
) -> list[Row]:
    first = first_of(trials)
    labelled = uses(first, purposes)
    failed = {use: a.cell for use in labelled.values() if (a := worst(trials, use)).fails}
    purpose = "inference" if "inference" in purposes else first.learning
    if not failed:
        if all(worst(trials, use).works for use in labelled.values()):
            return [("What to do", "Use it as it is."), ("For the code", _command(first, purpose))]
        return [("What to do", "Check your own job with qfsdp-matrix audit.")]
    mended = {s: each for s, each in cured(trials, every).items() if each}
    if mended and not first.is_cured and any(worst(mended, use).works for use in failed):
        text = _with_the_cure(first, mended, labelled, [s for s in trials if s not in mended])
        return [("What to do", text), ("For the code", _command(first, purpose))]
    notes = (note_for(cell) for cell in failed.values() if cell)
    if advice := dict.fromkeys(note.advice for note in notes if note and note.advice):
        return [("What to do", " ".join(list(advice)[:2]))]
    neighbours = Neighbours(run, every.values())
    for needed in (first.uses, [purpose]):
        for other in neighbours.serving(first.case, needed):
            text = f"Use {name(other.case)}{', with shardable' * other.is_cured}."
            return [("What to do", text), ("For the code", _command(other, purpose))]
    return [("What to do", "Nothing that was run serves in its place.")]


def _with_the_cure(
    first: Assessment, mended: Trials, labelled: dict[str, str], not_run: list[str]
) -> str:
    option = ", for_fsdp1=True" * (first.case.fsdp == "fsdp1")
    text = f"Call shardable.prepare_(model{option}), and then shard."
    left = {label: a for label, use in labelled.items() if not (a := worst(mended, use)).works}
    text += f" With it, {'the rest is' if left else 'all of these are'} yes"
    text += "".join(f"; {label.lower()}: {plainly(answer)}" for label, answer in left.items()) + "."
    notes = (note_for(answer.cell) for answer in left.values() if answer.cell)
    text += "".join(dict.fromkeys(f" For that: {note.advice}" for note in notes if note))
    if elsewhere := caveats.also_wrong([each for each in mended.values() if each]):
        text += f" It is still {elsewhere}."
    if not_run:
        others = words.listed([words.for_scenario(scenario) for scenario in not_run], "or")
        text += f" The recorded runs do not have it together with {others}."
    return text


def _command(each: Assessment, purpose: str) -> str:
    case = each.case
    asked = ["--for", purpose, "--backend", case.backend, "--fsdp", case.fsdp or ""]
    like = words.setting(f"{case.backend}/{case.recipe}")
    return shlex.join(["qfsdp-matrix", "recommend", *asked, "--like", like])


def beware(trials: Trials, run: Results) -> list[Row]:
    """The silent faults that the verdict does not show, and the limits of its passes."""
    ran = [each for each in trials.values() if each]
    if not any(answer.works for each in ran for answer in each.answers.values()):
        return []
    found = [f"It is {caveats.also_wrong(ran)}. {why(c)}" for c in caveats.elsewhere(ran)[:1]]
    limits = caveats.of_cells((cell for each in ran for cell in each.cells), run)
    return [("Note", text) for text in found + [f"{t[0].upper()}{t[1:]}." for t in limits]]


def source(each: Assessment, run: Results) -> str:
    return f"Tested on {stack_line(run, each.cells)}. {unfinished(run)}".strip()
