"""A selection, resolved against the installed plug-ins."""

from dataclasses import replace

from qfsdp_matrix import locators
from qfsdp_matrix.planning import digests, plan, plugins
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import ids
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
        planner = plan.Planner(self.suite, self.backends, bool(self.model), world_size)
        whole = planner.plan(replace(selection, backends=selection.backends or tuple(self.given)))
        self.digest = ids.digest(plan.cell_ids(whole))
        self.plan = plan.split(whole, *selection.split) if selection.split else whole

    def launches(self) -> list[int]:
        """The sizes of the process groups that the plan needs."""
        cells = ((case, check) for case, checks in self.plan.items() for check in checks)
        return sorted({size for cell in cells for size in self.suite.launches(*cell)})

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
