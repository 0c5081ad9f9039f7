"""Turns observed outcomes into cells: whose fault is it, and which cause does it share?

Both answers come from other cells, such as the float control's. Those are observed even if they
were not selected, so a cell's status and finding do not depend on what else was.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.results.cells import LOUD, RED, Cell, Outcome, Roles
from qfsdp_matrix.results.ids import UNSHARDED, Case
from qfsdp_matrix.results.privacy import scrub
from qfsdp_matrix.results.signatures import named, normalize, signature, symptom


@dataclass(frozen=True)
class Attribution:
    observe: Callable[[Case, list[str]], Iterator[tuple[str, Outcome]]]
    control_for: Callable[[Case], Case]
    explained_by: Callable[[Case, str], Sequence[str]]
    roles: Roles
    whose_on_any_machine: Callable[[Case, Outcome], str | None] = lambda case, control: None
    can_run: Callable[[Case], bool] = lambda case: True

    def cells(self, case: Case, checks: list[str]) -> Iterator[Cell]:
        red = {}
        for check, outcome in self.observe(case, checks):
            if outcome.status in RED | {"unsupported"} and outcome.stage != "import":
                red[check] = outcome
            else:
                yield _cell(case, check, outcome)
        dict(self.observe(self.control_for(case), list(red)))  # in one launch
        tried = set()
        for check, outcome in red.items():
            outcome, scope = self._own(case, check), ""
            if outcome.status == "wrong" and not (case.is_op or outcome.blame):
                cause, scope = self._root(case, check)
                outcome = outcome.model_copy(update={"cause": cause})
            elif outcome.status in LOUD and not outcome.blame and symptom(outcome) not in tried:
                tried.add(symptom(outcome))  # the case's other checks only repeat it
                seen = self._without_fsdp(case, check)
                outcome = outcome.model_copy(update={"without_fsdp": seen})
            yield _cell(case, check, outcome, scope)

    def _one(self, case: Case, check: str) -> Outcome:
        return dict(self.observe(case, [check]))[check]

    def _own(self, case: Case, check: str) -> Outcome:
        """The outcome, less what the platform does to a float model too."""
        outcome = self._one(case, check)
        if outcome.status not in RED | {"unsupported"}:
            return outcome
        control = self._one(self.control_for(case), check)
        if outcome.status == "unsupported":
            if case.backend == self.roles.control or symptom(control) != symptom(outcome):
                return outcome
            return _untested(outcome, "is refused too")
        if control.status in RED and (whose := self.whose_on_any_machine(case, control)):
            # No machine would do better, so this is the user's answer.
            alike = symptom(control) == symptom(outcome)
            return outcome.model_copy(update={"blame": whose if alike else None})
        if control.status not in RED or case.backend == self.roles.control:
            return outcome
        how = "fails the same way"
        if outcome.status == "wrong":
            for cause, message in (outcome.faults or {outcome.cause: outcome.message}).items():
                if cause == outcome.cause and cause not in control.faults:
                    return outcome
                if cause not in control.faults:
                    rest = {k: v for k, v in outcome.metrics.items() if k != "error"}
                    update = {"cause": cause, "message": scrub(message), "metrics": rest}
                    return outcome.model_copy(update=update | {"tolerance": None})
        elif symptom(control) != symptom(outcome):
            if self._stands_alone(case, check, outcome, control):
                return outcome
            how = "fails here too, in another way, so this may be the platform's fault"
        return _untested(outcome, how)

    def _stands_alone(self, case: Case, check: str, outcome: Outcome, control: Outcome) -> bool:
        """Whether something shows a loud failure to be the backend's, though the control fails."""
        stages = ["reference", *(["quantize", "shard"][:: -1 if case.order == "after" else 1])]
        ours, theirs = (
            stages.index(o.stage) if o.stage in stages else len(stages) for o in (outcome, control)
        )
        if ours < theirs or (outcome.frame and not outcome.frame.startswith("torch/")):
            return True
        for simpler in self._simpler(case):
            if symptom(self._one(simpler, check)) == symptom(outcome):
                return self._own(simpler, check).status in LOUD
        return self._without_fsdp(case, check) == "fails alike"

    def _without_fsdp(self, case: Case, check: str) -> str | None:
        outcome = self._one(case, check)
        if outcome.stage == "reference" or case.is_op:
            return "fails alike"
        alone = self._one(replace(case, fsdp=UNSHARDED), check)
        if alone.status in LOUD:
            # Not by the frame or the class's name, since FSDP wraps and renames the model.
            same = _wording(alone) == _wording(outcome)
            return "fails alike" if same else "fails otherwise"
        # With no FSDP to average the gradients, `wrong` says only that nothing was raised.
        return "runs" if alone.status in ("pass", "wrong") else None

    def _root(self, case: Case, check: str) -> tuple[str, str]:
        """The first symptom in the simplest case that shows it, and that case's scenario."""

        def wrong(case: Case, check: str) -> str:
            raw = self._one(case, check).status == "wrong"
            return own.cause if raw and (own := self._own(case, check)).status == "wrong" else ""

        first = next(name for name in (*self.explained_by(case, check), check) if wrong(case, name))
        for simpler in self._simpler(case):
            if wrong(simpler, first) == wrong(case, first):
                return self._root(simpler, first)
        scope = "" if case.scenario == self.roles.scenario else case.scenario or ""
        return wrong(case, first), scope

    def _simpler(self, case: Case) -> Iterator[Case]:
        """The case with no scenario and then, for a combination, with each of its parts."""
        if case.scenario and case.scenario != self.roles.scenario:
            size = min(case.world_size or 2, 2)
            yield replace(case, scenario=self.roles.scenario, world_size=size)
        if case.scenarios[1:]:
            parts = (replace(case, scenario=part) for part in case.scenarios)
            yield from filter(self.can_run, parts)


def _untested(outcome: Outcome, how: str) -> Outcome:
    reason = f"the float control {how}: {outcome.message}"
    return outcome.model_copy(update={"status": "untested", "message": reason, "cause": ""})


def _wording(outcome: Outcome) -> tuple[str, str]:
    return outcome.status, re.sub(r"(?<= for )\w+:$", "", normalize(outcome.message))


def _cell(case: Case, check: str, outcome: Outcome, scope: str = "") -> Cell:
    cell = Cell(id=case.cell(check), **vars(outcome))
    # Loud ones stay apart, since a pasted error is matched by its own message.
    note = note_for(cell) if cell.status == "wrong" else None
    cell.finding = named(note.finding) if note and note.finding else signature(cell, scope)
    return cell
