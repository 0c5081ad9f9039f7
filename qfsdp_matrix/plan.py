"""Turns a selection into the cases to run, each with its checks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from qfsdp_matrix import ids
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.ids import CONTROL, GENERATIONS, ORDERS, Case
from qfsdp_matrix.registry import Backend
from qfsdp_matrix.settings import MAX_WORLD_SIZE, PROFILES, Selection
from qfsdp_matrix.suite import Suite

Plan = dict[Case, list[str]]


def cell_ids(plan: Plan) -> list[str]:
    return [case.cell(check) for case, checks in plan.items() for check in checks]


def split(plan: Plan, part: int, parts: int) -> Plan:
    """Deal the cases out. Each round starts one seat later, since neighbours differ in cost."""
    cases = sorted(plan, key=lambda case: case.id)
    mine = {case for i, case in enumerate(cases) if (i + i // parts) % parts == part - 1}
    return {case: checks for case, checks in plan.items() if case in mine}


@dataclass(frozen=True)
class Planner:
    suite: Suite
    backends: Mapping[str, Backend]
    own_model: bool = False
    world_size: int = 2
    """For the scenarios that do not set one."""

    def plan(self, selection: Selection) -> Plan:
        self._validate(selection)
        cells = self._cells(selection)
        if selection.patterns:
            matched = (self._matching(p, cells, selection) for p in selection.patterns)
            cells = {cell_id: cell for found in matched for cell_id, cell in found.items()}
        if not cells:
            raise UsageError(
                "no cell applies to this selection: some scenarios need one order, one FSDP"
                " generation, more ranks or their own model (see docs/matrix.md)"
            )
        plan: Plan = {}
        # The control goes first, so that the other backends find its outcomes ready.
        for case, check in sorted(cells.values(), key=lambda cell: cell[0].backend != CONTROL):
            plan.setdefault(case, []).append(check)
        return plan

    def _validate(self, selection: Selection) -> None:
        def known(kind: str, names: tuple[str, ...], valid: list[str]) -> None:
            for name in names:
                if name not in valid:
                    raise unknown(kind, name, valid)

        known("backend", selection.backends, list(self.backends))
        chosen = [self.backends[name] for name in selection.backends or self.backends]
        known("recipe", selection.recipes, [r for backend in chosen for r in backend.recipes])
        known("profile", (selection.profile,), list(PROFILES))
        known("FSDP generation", selection.fsdp, list(GENERATIONS))
        known("order", selection.orders, list(ORDERS))
        known("scenario", selection.scenarios, list(self.suite.scenarios))
        known("check", selection.checks, [*self.suite.checks, "op", *self.suite.ops])
        for size in selection.world_sizes:
            if not 1 <= size <= MAX_WORLD_SIZE:
                raise UsageError(f"the world size must be from 1 to {MAX_WORLD_SIZE}, not {size}")

    def _matching(
        self, pattern: str, cells: dict[str, tuple[Case, str]], selection: Selection
    ) -> dict[str, tuple[Case, str]]:
        """The profile's cells that match or, if none does, those of any profile."""
        if found := [i for i in cells if ids.matches(pattern, i)]:
            return {i: cells[i] for i in found}
        sizes = tuple(int(size) for size in re.findall(r"/w(\d{1,9})(?:/|$)", pattern))
        wide = replace(selection, profile="full", world_sizes=selection.world_sizes or sizes)
        self._validate(wide)
        every = self._cells(wide)
        if not (found := ids.select(pattern, every)):
            depth = pattern.count("/") + 1
            raise unknown("id or pattern", pattern, ("/".join(i.split("/")[:depth]) for i in every))
        if not ids.matches(pattern, found[0]):
            found = ids.select(pattern, cells) or found
        return {i: every[i] for i in found}

    def _cells(self, selection: Selection) -> dict[str, tuple[Case, str]]:
        cells = {}
        for name in selection.backends or self.backends:
            recipes = list(self.backends[name].recipes.values())
            if selection.recipes:
                recipes = [recipe for recipe in recipes if recipe.name in selection.recipes]
            elif selection.profile == "smoke":
                recipes = recipes[:1]
            for recipe in recipes:
                for case, check in self._candidates(name, recipe.name, selection):
                    if self.suite.check(case, check).applies(recipe):
                        cells[case.cell(check)] = case, check
        return cells

    def _candidates(self, backend: str, recipe: str, s: Selection) -> Iterator[tuple[Case, str]]:
        checks = [check for check in self.suite.checks if not s.checks or check in s.checks]
        for scenario in s.scenarios or (self.suite.scenarios if s.profile == "full" else ["base"]):
            rules = self.suite.scenarios[scenario]
            sizes = s.world_sizes or (rules.world_size or self.world_size,)
            for size, fsdp, order in product(sizes, s.fsdp or GENERATIONS, s.orders or ORDERS):
                case = Case(backend, recipe, fsdp, order, scenario, size)
                if rules.applies(case, self.own_model):
                    yield from ((case, check) for check in checks)
        # An op cell has no generation, order, scenario, size or model; choosing one leaves it out.
        narrowed = s.checks or s.fsdp or s.orders or s.scenarios or s.world_sizes or self.own_model
        for op in self.suite.ops:
            if not narrowed or "op" in s.checks or op in s.checks:
                yield Case(backend, recipe), op
