"""A selection, resolved against the installed plug-ins."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packaging.requirements import Requirement

from qfsdp_matrix import locators
from qfsdp_matrix.adapter import Adapter, Recipe
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning import digests, plan, plugins
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Claims, Outcome
from qfsdp_matrix.results.ids import Case


class Matrix:
    """The backends and the plan for a selection. Making one starts no process."""

    def __init__(self, selection: Selection, world_size: int = 2) -> None:
        self.suite = plugins.suite()
        self.model = self.suite.locate_model(selection.model, selection.layers)
        self.selection = selection = replace(
            selection,
            adapters=tuple(map(locators.absolute, selection.adapters)),
            model=self.model.locator if self.model else None,
        )
        """With paths that hold in any working directory."""
        self.backends = plugins.installed()
        self.given = plugins.given(selection.adapters, self.backends)
        self.backends |= self.given
        planner = plan.Planner(self.suite, self.backends, self.model, world_size)
        chosen = replace(selection, backends=selection.backends or tuple(self.given))
        if self.model and self.model.quantization is not None:
            chosen = self._as_saved(chosen, self.model.quantization)
        whole = planner.plan(chosen)
        self.digest = ids.digest(plan.cell_ids(whole))
        self.plan = plan.split(whole, *selection.split) if selection.split else whole

    def _as_saved(self, selection: Selection, saved: Mapping[str, Any]) -> Selection:
        """A checkpoint that is already quantized has one recipe."""
        for name, backend in self.backends.items():
            is_broken = "unknown" in backend.recipes
            recipe = "" if is_broken else locators.load(backend.locator)().recipe_of(saved)
            if recipe not in backend.recipes:
                continue
            if {*selection.backends} - {name} or {*selection.recipes} - {recipe}:
                raise UsageError(
                    f"the model is already quantized, as {name}/{recipe}, and can only be tested"
                    " so. For another recipe, give its float checkpoint"
                )
            return replace(selection, backends=(name,), recipes=(recipe,))
        raise UsageError(
            f"the model is already quantized with {saved.get('quant_method', 'an unnamed method')},"
            " in a format that no adapter's recipe has. Give its float checkpoint, or an --adapter"
            " with `recipe_of`"
        )

    def packages(self) -> dict[str, list[str]]:
        """The distributions of each backend and scenario that has any."""
        needs = {}
        for name, backend in self.backends.items():
            own = (package for recipe in backend.recipes.values() for package in recipe.packages)
            needs[name] = (*backend.packages, *own)
        for name, packages in self.suite.packages.items():  # `diffusers` is both
            needs[name] = (*needs.get(name, ()), *packages)
        return {k: sorted({Requirement(p).name for p in v}) for k, v in needs.items() if v}

    def claims(self) -> dict[str, Claims]:
        """Of the recipes of the plan's backends."""
        return {
            f"{name}/{recipe.name}": Claims.model_validate(recipe, from_attributes=True)
            for name in dict.fromkeys(case.backend for case in self.plan)
            for recipe in self.backends[name].recipes.values()
        }

    def dropped(self) -> list[str]:
        """Patterns for the cells that the profile no longer has, of the plan's recipes."""
        planned = dict.fromkeys((case.backend, case.recipe) for case in self.plan)
        return [
            pattern
            for name, recipe in planned
            for pattern in self.suite.dropped(
                self.selection.profile, name, self.backends[name].recipes[recipe]
            )
        ]

    def check_versions(self) -> dict[str, int]:
        """Of the checks and ops that are past their first."""
        every = {**self.suite.checks, **self.suite.ops}
        return {name: needs.version for name, needs in every.items() if needs.version > 1}

    def distributions(self) -> list[str]:
        """All whose versions are recorded with the results."""
        own = self.model.packages if self.model else ()
        return [*own, *(name for names in self.packages().values() for name in names)]

    def launches(self) -> list[int]:
        """The sizes of the process groups that the plan needs."""
        cells = ((case, check) for case, checks in self.plan.items() for check in checks)
        return sorted({size for cell in cells for size in self.suite.launches(*cell)})

    def script(self, case: Case, check: str, seen: Outcome | None = None) -> str | None:
        """The cell's short script, if it has one. `seen` is its outcome, if known."""
        return self.suite.script(case, check, *self._adapter(case), self.selection.seed, seen)

    def snippet(self, case: Case) -> str:
        return self.suite.snippet(case, *self._adapter(case))

    def _adapter(self, case: Case) -> tuple[Adapter, Recipe]:
        backend = self.backends[case.backend]
        return locators.load(backend.locator)(), backend.recipes[case.recipe]

    def file_digests(self) -> dict[str, str]:
        named = [*self.selection.adapters, self.selection.model or ""]
        files = filter(None, map(locators.file_of, named))
        modules = [name for backend in self.given.values() for name in backend.modules]
        return digests.of(files, modules)

    def control_for(self, case: Case) -> Case:
        """The same case on a float model of the same dtype, which trains the same parameters."""
        backend = self.backends[self.suite.roles.control]
        if case.backend == backend.name:
            return case
        recipe = self.backends[case.backend].recipes[case.recipe]
        control = next(c for c in backend.recipes.values() if c.trainable == recipe.trainable)
        name = control.name if control.dtype == recipe.dtype else f"{control.name}@{recipe.dtype}"
        return replace(case, backend=backend.name, recipe=name)
