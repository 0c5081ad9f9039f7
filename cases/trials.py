"""One rank's part in a job: it makes the kit's set-up, and runs the kit's checks on it."""

import hashlib
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import UNSHARDED, Announce, Job, Outcome, SubjectError

from . import libraries, scenarios
from .kit import building
from .kit.check import Check
from .kit.checks import CHECKS
from .kit.op_checks import OP_CHECKS
from .kit.setups import Setup
from .kit.verdict import NOT_FINITE, Verdict
from .stacks import accelerate_scenario as accelerate
from .stacks import own_model
from .stages import Stages


@dataclass(frozen=True)
class _Reference:
    expected: Any
    rounding: float = 0.0
    failure: str = ""
    """What the mixed-precision reference raised, if it did.

    It only imitates the policy, so that proves nothing. `expected` is then the float model's, with
    which the whole check still runs, and can raise.
    """


class KitTrial:
    def __init__(
        self, job: Job, rank: int, adapter: Adapter, recipe: Recipe, device: Any, announce: Announce
    ) -> None:
        self._job, self._rank, self._device = job, rank, device
        recipe = scenarios.recipe_for(job.case.scenarios, recipe)
        self._adapter, self._recipe = adapter, recipe
        self._stages = Stages(announce)
        self._checks = OP_CHECKS if job.case.is_op else CHECKS
        self._expected: dict[str, _Reference] = {}

    def prepare(self, check: str) -> None:
        self._stages.enter("reference")
        if self._cannot_be_saved:
            return
        file = self._shared_reference(self._checks[check])
        if file is None:
            self._expected[check] = self._expect(check)
        elif self._rank == 0 and not file.exists():
            file.parent.mkdir(exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            torch.save(self._expect(check), draft)
            draft.replace(file)
        if not self._job.step:
            building.load_on_rank0(self._setup, self._checks[check].loads)

    def run(self, check: str) -> Outcome:
        self._stages.enter(check)
        setup, verdict = self._setup, Verdict()
        if self._cannot_be_saved:
            reason = "the adapter has no quantization_config, so transformers cannot save the model"
            return Outcome(status="untested", message=reason)
        file = self._shared_reference(self._checks[check])
        reference = torch.load(file, weights_only=False) if file else self._expected.pop(check)
        if reference.rounding:
            setup = replace(setup, rounding=reference.rounding)
        stand_in = reference.failure and reference.expected is not None
        try:
            self._checks[check].verify(setup, reference.expected, verdict)
        except SubjectError as error:
            if not setup.fsdp and setup.param_dtype:
                return Outcome(status="untested", message="only an imitation of the policy raised")
            if verdict.status == "wrong" and not stand_in:
                error.earlier = _outcome(verdict)
            raise
        if stand_in:
            reason = f"it runs, but no mixed-precision reference does: {reference.failure}"
            return Outcome(status="untested", message=reason)
        if setup.param_dtype and reference.expected is not None and verdict.cause == NOT_FINITE:
            reason = f"only an imitation of the policy overflowed: {verdict.message}"
            return Outcome(status="untested", message=reason)
        return _outcome(verdict)

    def _setup_for(self, check: str) -> Setup:
        return replace(self._setup, gradients=self._checks[check].gradients)

    @property
    def _cannot_be_saved(self) -> bool:
        setup = self._setup
        return setup.prequantized and setup.library.quantizes and setup.library.config() is None

    @cached_property
    def _setup(self) -> Setup:
        job, case = self._job, self._job.case
        setup = Setup(
            libraries.library(self._adapter, self._recipe, case.fsdp),
            rank=self._rank,
            launch=job.step,
            device=self._device,
            seed=job.seed,
            folder=job.scratch,
            under_test=self._stages.under_test,
        )
        if not (case.fsdp and case.order and case.world_size):
            return setup
        fsdp = None if case.fsdp == UNSHARDED else case.fsdp
        setup = replace(setup, fsdp=fsdp, order=case.order, world_size=case.world_size)
        if job.model:
            with setup.under_test():
                setup = own_model.modify(setup, job.model, accelerate.NAME in case.scenarios)
        return scenarios.apply(case.scenarios, setup)

    def _expect(self, check: str) -> _Reference:
        expect, setup = self._checks[check].expect, self._setup_for(check)
        try:
            with self._stages.under_test():
                return _Reference(expect(setup), building.rounding(setup))
        except SubjectError as error:
            if not setup.param_dtype:
                raise
            failure = repr(error.__cause__)
        return _Reference(expect(replace(setup, stand_in=True)), failure=failure)

    def _shared_reference(self, check: Check) -> Path | None:
        """The file in which rank 0 leaves the reference, for its peers and for like cases."""
        case, setup = self._job.case, self._setup
        # An op's weights are under test themselves, and a user's model would fill the disk.
        if case.is_op or self._job.model:
            return None
        depends_on = (
            case.backend,
            case.recipe,
            check.expect.__module__,
            setup.model.name,
            setup.sources,
            [name for name in case.scenarios if scenarios.SCENARIOS[name].own_reference],
            setup.param_dtype and (setup.param_dtype, setup.order, bool(setup.load) and setup.fsdp),
            check.gradients and setup.fsdp == "fsdp2",
            libraries.has_fsdp1_call(self._adapter) and setup.fsdp == "fsdp1",
        )
        return self._job.references / hashlib.sha256(repr(depends_on).encode()).hexdigest()


def _outcome(verdict: Verdict) -> Outcome:
    outcome = Outcome(
        status=verdict.status,
        cause=verdict.cause,
        message=verdict.message,
        stage=verdict.stage,
        metrics=verdict.metrics,
        faults=verdict.faults,
    )
    if verdict.closest:
        error, outcome.tolerance = verdict.closest
        outcome.metrics["error"] = float(f"{error:.3g}") if math.isfinite(error) else None
    return outcome
