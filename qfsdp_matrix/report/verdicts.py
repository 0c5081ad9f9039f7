"""The few lines with which `explain` begins: what works, and what to do."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

from qfsdp_matrix.analysis import caveats, recommending, works
from qfsdp_matrix.analysis.nearest import Neighbours
from qfsdp_matrix.analysis.works import Answer, Assessment
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results, Roles
from qfsdp_matrix.results.ids import Case

WORDS = {
    "pass": "works",
    "wrong": "WRONG with no error",
    "error": "raises an error",
    "crash": "crashes",
    "hang": "hangs",
    "unsupported": "is refused",
    "untested": "not established",
}
_MOST_NAMES = 4


def said(answer: Answer) -> str:
    """The answer in words, with the check that failed or the reason that one did not run."""
    word, cell = WORDS[answer.status], answer.cell
    if cell is None:
        return word if answer.works else f"{word} (not all of its checks ran)"
    reason = cell.check if answer.fails else cell.message.partition("\n")[0][:90] or cell.check
    return f"{word} ({reason})"


def name(case: Case, roles: Roles) -> str:
    parts = case.backend, case.recipe, case.fsdp, case.order, case.scenario
    return "/".join(part for part in parts if part and part != roles.scenario)


def recommend_command(each: Assessment, purpose: str) -> str:
    case, roles = each.case, each.roles
    scenario = "+".join(n for n in case.scenarios if n not in (roles.scenario, roles.cure))
    words = ["qfsdp-matrix", "recommend", "--for", purpose, "--backend", case.backend]
    return shlex.join(
        [*words, "--fsdp", case.fsdp or "", *["--scenario", scenario] * bool(scenario)]
    )


def lines(cells: Sequence[Cell], run: Results, every: dict[Case, Assessment]) -> list[str]:
    """Inference, training, saving and what to do; then the warnings for whatever works."""
    shown = _asked_about(cells, run.run.roles, every)
    if not shown:
        return ["No sharded model of it ran, so nothing is established."]
    learning = {each.learning for each in shown}
    saving = _line(shown, [works.SAVING])
    if "lora" in learning:
        saving += f". The adapters alone: {_line(shown, [works.ADAPTERS])}"
    warned: dict[str, list[Assessment]] = defaultdict(list)
    for each in shown:
        if any(answer.works for answer in each.answers.values()):
            for text in caveats.warnings(each, run):
                warned[text].append(each)
    warnings = [
        f"Warning:    {f'{_names(own, shown)}: ' if shown[1:] else ''}{text}"
        for text, own in warned.items()
    ]
    return [
        f"Inference:  {_line(shown, ['inference'])}",
        f"Training:   {'with LoRA, ' * (learning == {'lora'})}{_line(shown, sorted(learning))}",
        f"Saving:     {saving}",
        f"What to do: {_advice(shown, run, every)}",
        *warnings,
    ]


def _asked_about(
    cells: Sequence[Cell], roles: Roles, every: dict[Case, Assessment]
) -> list[Assessment]:
    """In the plain scenario or, if that was not selected, in the simplest that were."""
    keys = dict.fromkeys(works.key(cell.case) for cell in cells if cell.fsdp)
    recipes = {(cell.backend, cell.recipe) for cell in cells}
    found = [every[key] for key in keys or every if (key.backend, key.recipe) in recipes]

    def changes(each: Assessment) -> int:
        return len({*each.case.scenarios} - {roles.scenario})

    fewest = min(map(changes, found), default=0)
    return [each for each in found if changes(each) == fewest]


def _names(some: list[Assessment], shown: list[Assessment]) -> str:
    """Without the parts that all that are shown have in common."""
    axes = ("backend", "recipe", "fsdp", "order", "scenario")
    differing = [axis for axis in axes if len({getattr(a.case, axis) for a in shown}) > 1]
    names = ["/".join(getattr(each.case, axis) for axis in differing) for each in some]
    if len(names) <= _MOST_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:2])} and {len(names) - 2} more"


def _line(shown: list[Assessment], uses: list[str]) -> str:
    pairs = [(each, each.answers[use]) for each in shown for use in uses if use in each.answers]
    if not pairs:
        return "the recipe is not for that"
    if len({answer.status for _, answer in pairs}) == 1:
        return said(pairs[0][1])
    return "; ".join(
        f"{WORDS[status]} on {_names(own, shown)}"
        for status in ("pass", *WORST_FIRST[:-1])
        if (own := [each for each, answer in pairs if answer.status == status])
    )


def _advice(shown: list[Assessment], run: Results, every: dict[Case, Assessment]) -> str:
    roles = run.run.roles
    cured = (every.get(works.with_cure(each.case, roles)) for each in shown)
    options = sorted(dict.fromkeys([*shown, *filter(None, cured)]), key=recommending.rank)
    for each in sorted(options, key=lambda each: (bool(each.silent), each not in shown)):
        if all(map(each.works_for, each.answers)):
            use = f"use {name(each.case, roles)}"
            if each not in shown:
                use = (
                    f"add `{roles.cure}`. With it, {name(each.case, roles)} works for all of these"
                )
            but = f", though it is {caveats.silent(each)}" if each.silent else ""
            return f"{use}{but}. For the code: {recommend_command(each, each.learning)}"
    if not any(answer.fails for each in shown for answer in each.answers.values()):
        return f"run it where it can be tested: qfsdp-matrix run {shlex.quote(shown[0].case.id)}"
    neighbours = Neighbours(run, every.values())
    origin = min(shown, key=recommending.rank)
    for uses in (origin.uses, [origin.learning], origin.uses[:1]):
        for each in neighbours.serving(origin.case, uses):
            what = "all of these" if uses[1:] else uses[0]
            command = recommend_command(each, each.learning if uses[1:] else uses[0])
            return f"use {name(each.case, roles)}, which works for {what}. For the code: {command}"
    return "nothing in this run serves in its place; the findings below say why"
