"""The answer to a question, on one screen."""

from qfsdp_matrix.analysis import words, works
from qfsdp_matrix.analysis.questions import Question
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.report import verdicts
from qfsdp_matrix.report.text import labelled, plural
from qfsdp_matrix.report.verdicts import Trials
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Results
from qfsdp_matrix.results.ids import Case

_MOST_OTHERS = 4
_MARKS = {"*": "run only in part of what you asked about", "!": "silently wrong in another use"}
EXAMPLES = ("QLoRA FSDP2", "8bit LoRA FSDP1", "can I resume a load_in_4bit run?", "fp8 training")
FIND_OUT = """To find out, watch your own job, or add the library as docs/adapters.md describes:
  qfsdp-matrix audit -- torchrun --nproc-per-node 8 train.py"""


def understood(question: Question) -> str:
    known = ", ".join(word.say for word in question.words) or "nothing"
    aside = f" Set aside: {', '.join(question.aside)}." * bool(question.aside)
    return labelled([("", f"Understood as: {known}.{aside}")])


def without_a_verdict(question: Question) -> str:
    if not question.words:
        examples = "".join(f"  qfsdp-matrix explain '{text}'\n" for text in EXAMPLES)
        return f"It answers such questions as:\n{examples}  qfsdp-matrix explain --error FILE"
    what = words.listed(question.untested) or "That combination"
    return f"{what}: not tested, so there is no verdict.\n{FIND_OUT}"


def fitting(question: Question, every: dict[Case, Assessment]) -> list[Trials]:
    """Each set-up that fits, in the scenarios asked about. The one to answer for is first."""
    ran = {works.setup(case): each for case, each in every.items()}
    found = []
    for recipe in question.recipes:
        backend, _, name = recipe.partition("/")
        for fsdp in sorted(question.values("fsdp") or ids.GENERATIONS, reverse=True):
            case = Case(backend, name, fsdp, question.order)
            if case in ran and {*question.purposes} <= {*ran[case].uses}:
                found.append(_trials(case, question, ran[case], every))
    # A float model answers only a question that fits nothing else.
    return sorted(filter(_ran, found), key=lambda trials: (_is_control(trials), not _tells(trials)))


def _ran(trials: Trials) -> bool:
    return any(trials.values())


def _is_control(trials: Trials) -> bool:
    first = verdicts.first_of(trials)
    return first.case.backend == first.roles.control


def _tells(trials: Trials) -> bool:
    statuses = (a.status for each in trials.values() if each for a in each.answers.values())
    return any(status != "untested" for status in statuses)


def _trials(
    case: Case, question: Question, some: Assessment, every: dict[Case, Assessment]
) -> Trials:
    """The scenarios together if they ran so, and else each alone, beside the plain one."""
    roles = some.roles

    def in_scenario(scenario: str) -> Assessment | None:
        there = works.in_scenario(case, scenario)
        cure = roles.cure in question.values("scenario")
        return works.cured(there, every) if cure else every.get(there)

    asked = question.scenarios(roles)
    if roles.scenario not in asked and (together := in_scenario(ids.combined(asked))):
        return {ids.combined(asked): together}
    trials = {scenario: in_scenario(scenario) for scenario in asked}
    return trials if _ran(trials) else trials | {roles.scenario: in_scenario(roles.scenario)}


def text(
    question: Question, found: list[Trials], run: Results, every: dict[Case, Assessment]
) -> str:
    main, purposes = found[0], question.purposes
    first = verdicts.first_of(main)
    rows = [*verdicts.rows(main, purposes), *verdicts.what_to_do(main, purposes, run, every)]
    rows += [("Note", word.remark) for word in question.words if word.remark]
    if len(main) > 1 and first.roles.scenario not in main:
        rows.append(("Note", "Each of these was run alone, and they were not run together."))
    rows += verdicts.beware(main, run)
    where = words.listed([words.for_scenario(scenario) for scenario in main], "or")
    heading = f"{verdicts.name(first.case)}, with {'shardable and ' * first.is_cured}{where}"
    source = verdicts.source(first, run)
    parts = [labelled([("", heading), *rows]), _others(found, every), labelled([("", source)])]
    return "\n\n".join(filter(None, parts))


def _others(found: list[Trials], every: dict[Case, Assessment]) -> str:
    """The same under the other generation, and then the first of each library."""
    main = verdicts.first_of(found[0]).case
    rest = {verdicts.first_of(t).case: t for t in found[1:] if not _is_control(t)}
    twins = [case for case in rest if (case.backend, case.recipe) == (main.backend, main.recipe)]
    alike = [case for case in rest if case.fsdp == main.fsdp]
    firsts = {case.backend: case for case in reversed(alike)}.values()
    shown = [*twins, *sorted(alike, key=lambda case: case not in firsts)][:_MOST_OTHERS]
    if not shown:
        return ""
    lines = ["Others that fit, for loading / training / saving:"]
    for case in shown:
        name = f"under {(case.fsdp or '').upper()}" if case in twins else words.for_recipe(case)
        line = f"  {name}: {_briefly(rest[case])}"
        mended = verdicts.cured(rest[case], every)
        if _tells(mended) and not verdicts.first_of(rest[case]).is_cured:
            line += f". With shardable: {_briefly(mended)}"
        lines.append(line)
    marks = [f"{mark} {text}" for mark, text in _MARKS.items() if mark in "".join(lines)]
    lines += [f"  {'; '.join(marks)}"] * bool(marks)
    if more := len(twins) + len(alike) - len(shown):
        lines.append(f"  And {plural(more, 'more format')}: name one, or add --all.")
    return "\n".join(lines)


def _briefly(trials: Trials) -> str:
    ran = {scenario: each for scenario, each in trials.items() if each}
    needed = works.LOADING, verdicts.first_of(ran).learning, works.SAVING
    said = [verdicts.plainly(verdicts.worst(ran, use)) for use in needed]
    text = f"all {said[0]}" if len({*said}) == 1 else " / ".join(said)
    text += "*" * (len(ran) < len(trials))
    if "yes" in said and "silently wrong" not in said and verdicts.first_of(ran).silent:
        text += "!"
    return text
