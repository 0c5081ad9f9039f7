"""Ranks the set-ups that work for a purpose."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.results import ids


@dataclass(frozen=True)
class Wish:
    purpose: str
    backend: str | None = None
    fsdp: str | None = None
    scenario: str | None = None
    """With or without the cure. None is the plain one."""
    recipes: Sequence[str] = ()
    """As `backend/recipe`. Empty for any."""

    def covers(self, each: Assessment) -> bool:
        case, roles = each.case, each.roles
        asked = {*(self.scenario or roles.scenario).split("+")} - {roles.scenario}
        return (
            self.purpose in each.uses
            and case.backend == (self.backend or case.backend)
            and (case.backend != roles.control or self.backend == roles.control)
            and (not self.recipes or f"{case.backend}/{case.recipe}" in self.recipes)
            and case.fsdp == (self.fsdp or case.fsdp)
            and {*case.scenarios} - {roles.scenario} in (asked, asked | {roles.cure})
        )


def rank(each: Assessment) -> tuple[int, bool, float, float, bool, bool, bool]:
    """By the fewest silent faults, then savers of memory with no red check, bytes and error."""
    error = each.metric("quantization_error")
    return (
        len(each.faults),
        each.is_red or not each.saves_memory,
        round(each.share or math.inf, 2),
        math.inf if error is None else error,
        each.case.fsdp != ids.GENERATIONS[-1],
        bool(each.silent),
        each.case.order != ids.ORDERS[0],
    )


def working(wish: Wish, assessments: Iterable[Assessment]) -> list[Assessment]:
    return sorted(
        (a for a in assessments if wish.covers(a) and a.works_for(wish.purpose)), key=rank
    )
