"""Turns observed outcomes into cells: whose fault is it, and which cause does it share?

Both answers come from other cells, such as the float control's. Those are run if they were not
selected, so a cell's status and finding do not depend on what else was.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qfsdp_matrix.environment import obstacle
from qfsdp_matrix.findings import signature, symptom
from qfsdp_matrix.ids import CONTROL, Case
from qfsdp_matrix.registry import Backend, recipe_named
from qfsdp_matrix.results import RED, Cell, Environment, Outcome
from qfsdp_matrix.runner.worker import Worker
from qfsdp_matrix.suite import Suite


class Judge:
    """Shared by all workers. Two may observe one cell at once, which only wastes time."""

    def __init__(
        self, suite: Suite, backends: Mapping[str, Backend], environment: Environment
    ) -> None:
        self._suite, self._backends, self._environment = suite, backends, environment
        self._observed: dict[tuple[Case, str], Outcome] = {}

    def cells(self, worker: Worker, case: Case, checks: list[str]) -> Iterator[Cell]:
        red = {}
        for check, outcome in self._observe(worker, case, checks):
            if outcome.status in RED and outcome.stage != "import":
                red[check] = outcome
            else:
                yield _cell(case, check, outcome)
        controls = dict(self._observe(worker, self._control(case), list(red)))
        for check, outcome in red.items():
            if case.backend != CONTROL and symptom(controls[check]) == symptom(outcome):
                reason = f"the float control fails the same way: {outcome.message}"
                update = {"status": "untested", "message": reason, "cause": ""}
                outcome = outcome.model_copy(update=update)
            elif outcome.status == "wrong" and not case.is_op:
                outcome = outcome.model_copy(update={"cause": self._cause(worker, case, check)})
            yield _cell(case, check, outcome)

    def _observe(
        self, worker: Worker, case: Case, checks: list[str]
    ) -> Iterator[tuple[str, Outcome]]:
        backend = self._backends[case.backend]
        recipe = recipe_named(backend.recipes.values(), case.recipe)
        if reason := obstacle(backend, recipe, self._environment):
            yield from ((check, Outcome(status="untested", message=reason)) for check in checks)
            return
        known = {c: self._observed[case, c] for c in checks if (case, c) in self._observed}
        yield from known.items()
        for check, outcome in worker.run(backend, case, [c for c in checks if c not in known]):
            self._observed[case, check] = outcome
            yield check, outcome

    def _control(self, case: Case) -> Case:
        if case.backend == CONTROL:
            return case
        recipe = self._backends[case.backend].recipes[case.recipe]
        controls = self._backends[CONTROL].recipes.values()
        control = next(c for c in controls if c.trainable == recipe.trainable)
        name = control.name if control.dtype == recipe.dtype else f"{control.name}@{recipe.dtype}"
        return replace(case, backend=CONTROL, recipe=name)

    def _cause(self, worker: Worker, case: Case, check: str) -> str:
        """The first symptom in the case, and the simplest set-up that shows it."""

        def wrong(case: Case, check: str) -> str:
            outcome = dict(self._observe(worker, case, [check]))[check]
            return outcome.cause if outcome.status == "wrong" else ""

        earlier = self._suite.check(case, check).explained_by
        first = next(name for name in (*earlier, check) if wrong(case, name))
        cause = wrong(case, first)
        where = f"{case.fsdp}, quantized {case.order} sharding"
        if case.scenario != "base":
            base = replace(case, scenario="base", world_size=min(case.world_size or 2, 2))
            if wrong(base, first) != cause:
                where += f", {case.scenario}"
        return f"{cause} ({where})"


def _cell(case: Case, check: str, outcome: Outcome) -> Cell:
    cell = Cell(id=case.cell(check), **vars(outcome))
    cell.finding = signature(cell)
    return cell
