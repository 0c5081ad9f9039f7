"""Observes each cell at most once in a run."""

from collections.abc import Iterator, Mapping

from qfsdp_matrix.planning.plugins import Backend, recipe_named
from qfsdp_matrix.results.cells import Environment, Outcome
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.runner.environment import obstacle
from qfsdp_matrix.runner.worker import Worker
from qfsdp_matrix.suite import Suite


class Observer:
    """Shared by all workers. Two may observe one cell at once, which only wastes time."""

    def __init__(
        self, suite: Suite, backends: Mapping[str, Backend], environment: Environment
    ) -> None:
        self._suite, self._backends, self._environment = suite, backends, environment
        self._observed: dict[tuple[Case, str], Outcome] = {}

    def observe(
        self, worker: Worker, case: Case, checks: list[str]
    ) -> Iterator[tuple[str, Outcome]]:
        backend, placement = self._backends[case.backend], self._suite.placement_of(case)
        recipe = recipe_named(backend.recipes.values(), case.recipe)
        if reason := obstacle(backend, recipe, self._environment, placement.packages):
            yield from ((check, Outcome(status="untested", message=reason)) for check in checks)
            return
        caveats: dict[str, object] = {}
        if (self._environment.gpu_capability or (0, 0)) < (recipe.emulated_below or (0, 0)):
            caveats["emulated"] = True
        if placement.cpu_workaround and self._environment.device == "cpu":
            caveats["workaround"] = placement.cpu_workaround
        known = {c: self._observed[case, c] for c in checks if (case, c) in self._observed}
        yield from known.items()
        for check, outcome in worker.run(backend, case, [c for c in checks if c not in known]):
            outcome.metrics = outcome.metrics | caveats
            self._observed[case, check] = outcome
            yield check, outcome
