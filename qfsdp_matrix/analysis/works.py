"""The cells of one case, over its world sizes, and whether they show that it works."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from qfsdp_matrix.results.cells import RED, WORST_FIRST, Cell, Claims, Results, Roles, Status
from qfsdp_matrix.results.ids import Case

_LEARNING = ("forward", "memory", "backward", "optimizer", "training_loop")
PURPOSES = {
    "inference": ("forward", "inference", "memory"),
    "lora": _LEARNING,
    "training": _LEARNING,
}
SAVING, ADAPTERS = "saving", "adapters"
EXPORT = "export"
"""Only some scenarios and recipes have this check, so it counts only where it ran."""
USES = PURPOSES | {
    SAVING: ("state_dict", "checkpoint", "reshard", "resume", EXPORT),
    ADAPTERS: ("adapter_resume",),
}
"""Each works if all of its checks pass."""

FAILS = RED | {"unsupported"}


@dataclass(frozen=True)
class Answer:
    status: Status
    """`untested` where nothing failed, and not everything passed."""
    cell: Cell | None = None
    """The one to read, if there is one that did not pass."""

    @property
    def works(self) -> bool:
        return self.status == "pass"

    @property
    def fails(self) -> bool:
        return self.status in FAILS


@dataclass(frozen=True, eq=False)
class Assessment:
    """A recipe, a generation, an order and a scenario, over every world size that ran."""

    case: Case
    """At the smallest world size above 1, or at 1 if no other ran."""
    cells: list[Cell]
    claims: Claims
    roles: Roles
    relatives: list[Cell]
    """The wrong cells of this set-up, in every scenario."""

    @property
    def learning(self) -> str:
        return "training" if self.claims.trainable else "lora"

    @property
    def uses(self) -> list[str]:
        """Those that the recipe is for. One that leaves the weights float is only for training."""
        serves = self.claims.quantizes or self.case.backend == self.roles.control
        adapters = [] if self.claims.trainable else [ADAPTERS]
        return [*["inference"] * serves, self.learning, SAVING, *adapters]

    @property
    def is_fixed(self) -> bool:
        return self.roles.cure in self.case.scenarios

    @cached_property
    def answers(self) -> dict[str, Answer]:
        return {use: self.answer(USES[use]) for use in self.uses}

    def works_for(self, use: str) -> bool:
        """Whether it can be recommended, to people who will run it on GPUs."""
        return use in self.answers and self.answers[use].works and not self.gpu_fault

    @cached_property
    def gpu_fault(self) -> Cell | None:
        on_gpus = (cell for cell in self.silent if self.roles.gpu in cell.case.scenarios)
        return next((cell for cell in on_gpus if cell.check == "forward"), None)

    @cached_property
    def faults(self) -> list[Cell]:
        """Where it is silently wrong in its own scenario. Their number says how harmful it is."""
        own = {cell.check: cell for cell in reversed(self.cells) if cell.status == "wrong"}
        return [*filter(None, [self.gpu_fault]), *reversed(own.values())]

    def answer(self, checks: tuple[str, ...]) -> Answer:
        own = [cell for check in checks for cell in self.cells if cell.check == check]
        if failed := [cell for cell in own if cell.status in FAILS]:
            worst = min(failed, key=lambda cell: WORST_FIRST.index(cell.status))
            return Answer(worst.status, worst)
        unsure = next((c for c in own if c.status != "pass" and c.check != EXPORT), None)
        if unsure or {*checks} - {EXPORT} - {cell.check for cell in own}:
            return Answer("untested", unsure)
        return Answer("pass")

    @property
    def is_red(self) -> bool:
        return any(cell.status in RED for cell in self.cells)

    @cached_property
    def silent(self) -> list[Cell]:
        """The wrong cells to warn of beside this set-up, from any scenario.

        With `shardable` and without it count as two set-ups, so neither gets the other's.
        """
        cure = self.roles.cure
        alike = (c for c in self.relatives if (cure in c.case.scenarios) == self.is_fixed)
        return sorted(alike, key=lambda cell: cell.scenario != self.case.scenario)

    def metric(self, name: str) -> float | None:
        """The figure at the world size of `case`, if a check recorded it there."""
        values = (c.metrics.get(name) for c in self.cells if c.world_size == self.case.world_size)
        return next((value for value in values if isinstance(value, int | float)), None)

    @cached_property
    def share(self) -> float | None:
        """The bytes that a rank holds, against the float model's."""
        held, floats = self.metric("bytes_per_rank"), self.metric("float_bytes_per_rank")
        return held / floats if held and floats else None

    @property
    def saves_memory(self) -> bool:
        return self.claims.saves_memory and self.share is not None and self.share < 1


def key(case: Case) -> Case:
    return replace(case, world_size=None)


def setup(case: Case) -> Case:
    """What all of its scenarios and world sizes share."""
    return Case(case.backend, case.recipe, case.fsdp, case.order)


def in_scenario(case: Case, scenario: str) -> Case:
    return replace(key(case), scenario=scenario)


def assess(results: Results) -> dict[Case, Assessment]:
    """By `key`."""
    groups: dict[Case, list[Cell]] = defaultdict(list)
    wrong: dict[Case, list[Cell]] = defaultdict(list)
    for cell in results.cells:
        if cell.fsdp:
            case = Case(cell.backend, cell.recipe, cell.fsdp, cell.order, cell.scenario)
            groups[case].append(cell)
            if cell.status == "wrong":
                wrong[setup(case)].append(cell)
    return {
        case: Assessment(
            min(cells, key=lambda cell: (cell.world_size == 1, cell.world_size)).case,
            cells,
            results.run.recipes[cells[0].recipe_id],
            results.run.roles,
            wrong[setup(case)],
        )
        for case, cells in groups.items()
    }
