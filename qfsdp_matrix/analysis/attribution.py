"""Turns observed outcomes into cells: whose fault is it, and which cause does it share?

Both answers come from other cells, such as the float control's. Those are observed even if they
were not selected, so a cell's status and finding do not depend on what else was.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from qfsdp_matrix.results.cells import RED, Cell, Outcome, Roles
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.results.signatures import signature, symptom


@dataclass(frozen=True)
class Attribution:
    observe: Callable[[Case, list[str]], Iterator[tuple[str, Outcome]]]
    control_for: Callable[[Case], Case]
    explained_by: Callable[[Case, str], Sequence[str]]
    roles: Roles

    def cells(self, case: Case, checks: list[str]) -> Iterator[Cell]:
        red = {}
        for check, outcome in self.observe(case, checks):
            if outcome.status in RED and outcome.stage != "import":
                red[check] = outcome
            else:
                yield _cell(case, check, outcome)
        controls = dict(self.observe(self.control_for(case), list(red)))
        for check, outcome in red.items():
            if case.backend != self.roles.control and symptom(controls[check]) == symptom(outcome):
                reason = f"the float control fails the same way: {outcome.message}"
                update = {"status": "untested", "message": reason, "cause": ""}
                outcome = outcome.model_copy(update=update)
            elif outcome.status == "wrong" and not case.is_op:
                outcome = outcome.model_copy(update={"cause": self._cause(case, check)})
            yield _cell(case, check, outcome)

    def _cause(self, case: Case, check: str) -> str:
        """The first symptom in the case, and the simplest set-up that shows it."""

        def wrong(case: Case, check: str) -> str:
            outcome = dict(self.observe(case, [check]))[check]
            return outcome.cause if outcome.status == "wrong" else ""

        earlier = self.explained_by(case, check)
        first = next(name for name in (*earlier, check) if wrong(case, name))
        cause = wrong(case, first)
        where = f"{case.fsdp}, quantized {case.order} sharding"
        if case.scenario != self.roles.scenario:
            base = replace(
                case, scenario=self.roles.scenario, world_size=min(case.world_size or 2, 2)
            )
            if wrong(base, first) != cause:
                where += f", {case.scenario}"
        return f"{cause} ({where})"


def _cell(case: Case, check: str, outcome: Outcome) -> Cell:
    cell = Cell(id=case.cell(check), **vars(outcome))
    cell.finding = signature(cell)
    return cell
