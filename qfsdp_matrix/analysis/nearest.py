"""Finds the set-ups that really serve in place of one that failed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from qfsdp_matrix.analysis import works
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.results.cells import Cell, Claims, Results
from qfsdp_matrix.results.ids import Case

_FORMATS = (r"int4|nf4|fp4|intx|qat|qlora|w4", r"int8", r"fp8|float8")


@cache
def _formats(recipe: str) -> list[bool]:
    return [bool(re.search(pattern, recipe)) for pattern in _FORMATS]


def distance(origin: Case, other: Case) -> int:
    """How much a user would have to change. A scenario, such as the cure, costs least."""
    moved = (origin.backend, origin.recipe) != (other.backend, other.recipe)
    return (
        (origin.scenario != other.scenario)
        + 2 * (origin.order != other.order)
        + 4 * (origin.fsdp != other.fsdp)
        + 6 * (origin.backend != other.backend)
        + moved * (8 + 8 * (_formats(origin.recipe) != _formats(other.recipe)))
    )


def _same_kind(origin: Claims, other: Claims) -> bool:
    """One that saves no memory is never offered in place of one that was meant to."""
    alike = (origin.trainable, origin.quantizes) == (other.trainable, other.quantizes)
    return alike and other.saves_memory >= origin.saves_memory


class Neighbours:
    def __init__(self, results: Results, assessments: Iterable[Assessment] | None = None) -> None:
        self._roles, self._claims = results.run.roles, works.claims(results)
        self._sound: dict[str | None, list[Assessment]] = defaultdict(list)
        self._setups: dict[Case, dict[Case, Assessment]] = defaultdict(dict)
        for each in works.assess(results).values() if assessments is None else assessments:
            self._setups[works.setup(each.case)][works.key(each.case)] = each
            if each.case.backend != self._roles.control and not each.silent:
                self._sound[each.case.scenario].append(each)
        self._ops = [c for c in results.cells if c.fsdp is None and c.status == "pass"]
        self._ranked: dict[Case, list[Assessment]] = {}

    def serving(self, origin: Case, uses: Iterable[str]) -> Iterator[Assessment]:
        """The set-ups that work for all these uses, nearest first.

        That is the same one with the cure, and then others, which must be nowhere wrong.
        """
        if (key := works.key(origin)) not in self._ranked:
            scenarios = dict.fromkeys([key.scenario, works.with_cure(key, self._roles).scenario])
            near = (each for scenario in scenarios for each in self._sound[scenario])
            fit = (each for each in near if _same_kind(self._claims_of(origin), each.claims))
            ranked = sorted(fit, key=lambda a: (distance(origin, a.case), a.case.id))
            cured = works.cured(origin, self._setups[works.setup(origin)])
            self._ranked[key] = [cured, *ranked] if cured and not cured.faults else ranked
        needed = list(uses)
        return (each for each in self._ranked[key] if all(map(each.works_for, needed)))

    def of(self, cell: Cell) -> Iterator[Cell]:
        """The same check, where it passed in a set-up that serves the same purpose."""
        case, claims = cell.case, self._claims_of(cell.case)
        if case.is_op:
            same = (other for other in self._ops if other.check == cell.check)
            fit = (other for other in same if _same_kind(claims, self._claims_of(other.case)))
            yield from sorted(fit, key=lambda other: distance(case, other.case))
            return
        learning = "training" if claims.trainable else "lora"
        uses = [use for use, checks in works.USES.items() if cell.check in checks]
        uses = [learning if use in ("lora", "training") else use for use in uses]
        if not works.PURPOSES.keys() & uses:
            uses.append(learning)  # there is nothing to save of a model that cannot learn
        for each in self.serving(case, (u for u in uses if claims.quantizes or u != "inference")):
            yield from [c for c in each.cells if (c.check, c.status) == (cell.check, "pass")][:1]

    def _claims_of(self, case: Case) -> Claims:
        return self._claims[f"{case.backend}/{case.recipe}"]
