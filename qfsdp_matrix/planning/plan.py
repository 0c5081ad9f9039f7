"""Turns a selection into the cases to run, each with its checks."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby, product

from qfsdp_matrix.adapter import Recipe
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.planning.plugins import Backend
from qfsdp_matrix.planning.settings import MAX_WORLD_SIZE, PROFILES, Selection
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.ids import GENERATIONS, ORDERS, Case
from qfsdp_matrix.suite import Choice, ModelSpec, Placement, Suite

Plan = dict[Case, list[str]]

_NOTHING_APPLIES = (
    "no cell applies to this selection: some scenarios need one order, one FSDP generation,"
    " more ranks, their own model or another kind of recipe (see docs/matrix.md)"
)


def cell_ids(plan: Plan) -> list[str]:
    return [case.cell(check) for case, checks in plan.items() for check in checks]


def split(plan: Plan, part: int, parts: int) -> Plan:
    """Deal the cases out. Each round starts one seat later, since neighbours differ in cost."""
    cases = sorted(plan, key=lambda case: case.id)
    mine = {case for i, case in enumerate(cases) if (i + i // parts) % parts == part - 1}
    return {case: checks for case, checks in plan.items() if case in mine}


def _in_profile(chosen: list[Choice], usual: Collection[Choice], s: Selection) -> list[Choice]:
    """Those that the profile runs, going only by the axes that the user left to it."""
    left = [not s.fsdp, not s.orders, not s.checks]
    wanted = {tuple(compress(choice, left)) for choice in usual}
    return [choice for choice in chosen if tuple(compress(choice, left)) in wanted]


@dataclass(frozen=True)
class Planner:
    suite: Suite
    backends: Mapping[str, Backend]
    own_model: ModelSpec | None = None
    world_size: int = 2
    """For the scenarios that do not set one."""

    def plan(self, selection: Selection) -> Plan:
        self._validate(selection)
        cells = self._cells(selection)
        if selection.patterns:
            matched = (self._matching(p, cells, selection) for p in selection.patterns)
            cells = {cell_id: cell for found in matched for cell_id, cell in found.items()}
        if not cells:
            raise UsageError(_NOTHING_APPLIES)
        plan: Plan = {}
        control = self.suite.roles.control
        # The control goes first, so that the other backends find its outcomes ready.
        for case, check in sorted(cells.values(), key=lambda cell: cell[0].backend != control):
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
        for scenario in selection.scenarios:
            self._scenario(scenario)
        known("check", selection.checks, [*self.suite.checks, "op", *self.suite.ops])
        for size in selection.world_sizes:
            if not 1 <= size <= MAX_WORLD_SIZE:
                raise UsageError(f"the world size must be from 1 to {MAX_WORLD_SIZE}, not {size}")

    def _scenario(self, typed: str) -> tuple[str, Placement]:
        """The name that ids hold for one scenario, or for several joined with a plus."""
        names = ids.combined(typed.split("+")).split("+")
        for name in names:
            if name not in self.suite.scenarios:
                raise unknown("scenario", name, self.suite.scenarios)
        names = [name for name in names if name != self.suite.roles.scenario] or names
        return ids.combined(names), self.suite.placement(names)

    def _matching(
        self, pattern: str, cells: dict[str, tuple[Case, str]], selection: Selection
    ) -> dict[str, tuple[Case, str]]:
        """The profile's cells that match or, if none does, those of any profile."""
        if found := [i for i in cells if ids.matches(pattern, i)]:
            return {i: cells[i] for i in found}
        recipes = {name for backend in self.backends.values() for name in backend.recipes}
        typed = [name for name in ids.scenarios_in(pattern) if name not in recipes]
        wide = replace(
            selection,
            backends=selection.backends or tuple(self.backends),
            world_sizes=selection.world_sizes or ids.world_sizes_in(pattern),
            scenarios=selection.scenarios or tuple(typed),
        )
        self._validate(wide)
        pattern = "/".join(self._scenario(n)[0] if n in typed else n for n in pattern.split("/"))
        # Naming a backend that runs on request asks for it in this profile.
        asked = replace(selection, backends=wide.backends)
        for wider in (asked, replace(wide, profile="full"), replace(wide, profile="any")):
            every = self._cells(wider, whole_cases=True)
            if found := [i for i in every if ids.matches(pattern, i)]:
                return {i: every[i] for i in found}
        if not every:
            raise UsageError(_NOTHING_APPLIES)
        if not (found := ids.select(pattern, cells) or ids.select(pattern, every)):
            raise unknown("id or pattern", pattern, ids.prefixes(every, pattern))
        return {i: cells.get(i) or every[i] for i in found}

    def _cells(
        self, selection: Selection, whole_cases: bool = False
    ) -> dict[str, tuple[Case, str]]:
        cells = {}
        usual = [
            n for n, b in self.backends.items() if selection.profile == "full" or not b.on_request
        ]
        for name in selection.backends or usual:
            recipes = list(self.backends[name].recipes.values())
            if selection.recipes:
                recipes = [recipe for recipe in recipes if recipe.name in selection.recipes]
            elif selection.profile in ("quick", "smoke"):
                has_scenarios = partial(self.suite.profile, selection.profile)
                recipes = [r for r in recipes if has_scenarios(name, r)][:1]
            for recipe in recipes:
                for case, check in self._candidates(name, recipe, selection, whole_cases):
                    if self.suite.needs(case, check).applies(recipe):
                        cells[case.cell(check)] = case, check
        return cells

    def _candidates(
        self, backend: str, recipe: Recipe, s: Selection, whole_cases: bool
    ) -> Iterator[tuple[Case, str]]:
        usual = self.suite.profile(s.profile, backend, recipe)
        for scenario, rules in map(self._scenario, s.scenarios or usual):
            axes = s.fsdp or GENERATIONS, s.orders or ORDERS, self.suite.checks
            chosen = [c for c in product(*axes) if not s.checks or c[-1] in s.checks]
            if not (whole_cases or s.scenarios):
                chosen = _in_profile(chosen, usual[scenario], s)
            for size in s.world_sizes or (rules.world_size or self.world_size,):
                for (fsdp, order), own in groupby(chosen, lambda choice: choice[:2]):
                    case = Case(backend, recipe.name, fsdp, order, scenario, size)
                    if rules.applies(case, recipe, self.own_model):
                        yield from ((case, c) for *_, c in own if c not in rules.left_out)
        # An op cell has no generation, order, scenario, size or model; choosing one leaves it out.
        narrowed = s.checks or s.fsdp or s.orders or s.scenarios or s.world_sizes or self.own_model
        for op in self.suite.ops:
            if (not narrowed and s.profile != "quick") or "op" in s.checks or op in s.checks:
                yield Case(backend, recipe.name), op
