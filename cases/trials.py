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
from qfsdp_matrix.suite import Announce, Job, Outcome, SubjectError

from . import libraries
from .kit import building, scenarios
from .kit.check import Check
from .kit.checks import CHECKS
from .kit.op_checks import OP_CHECKS
from .kit.setups import Setup
from .kit.verdict import Verdict
from .stacks import own_model
from .stages import Stages


@dataclass(frozen=True)
class _NoReference:
    """The mixed-precision reference raised. It only imitates the policy, so that proves nothing."""

    failure: str


class KitTrial:
    def __init__(
        self, job: Job, rank: int, adapter: Adapter, recipe: Recipe, device: Any, announce: Announce
    ) -> None:
        self._job, self._rank, self._device = job, rank, device
        self._adapter, self._recipe = adapter, recipe
        self._stages = Stages(announce)
        self._checks = OP_CHECKS if job.case.is_op else CHECKS
        self._expected: dict[str, Any] = {}

    def prepare(self, check: str) -> None:
        self._stages.enter("reference")
        file = self._shared_reference(self._checks[check])
        if file is None:
            self._expected[check] = self._expect(check)
        elif self._rank == 0 and not file.exists():
            file.parent.mkdir(exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            torch.save(self._expect(check), draft)
            draft.replace(file)
        if not self._job.step:
            building.load_on_rank0(self._setup)

    def run(self, check: str) -> Outcome:
        self._stages.enter(check)
        setup, verdict = self._setup, Verdict()
        file = self._shared_reference(self._checks[check])
        expected = torch.load(file, weights_only=False) if file else self._expected.pop(check)
        if isinstance(expected, _NoReference):
            subject = building.sharded(setup)
            with setup.under_test():
                subject.output(setup.source, 0)
            verdict.untested(f"it runs, but no mixed-precision reference does: {expected.failure}")
        else:
            self._checks[check].verify(setup, expected, verdict)
        return _outcome(verdict)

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
        setup = replace(setup, fsdp=case.fsdp, order=case.order, world_size=case.world_size)
        if job.model:
            with setup.under_test():
                setup = replace(setup, model=own_model.blueprint(job.model))
        return scenarios.apply(case.scenarios, setup)

    def _expect(self, check: str) -> Any:
        try:
            with self._stages.under_test():
                return self._checks[check].expect(self._setup)
        except SubjectError as error:
            if not self._setup.param_dtype:
                raise
            return _NoReference(repr(error.__cause__))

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
            setup.param_dtype and (setup.param_dtype, setup.order),
            (check.gradients or libraries.has_fsdp1_call(self._adapter)) and setup.fsdp,
        )
        return self._job.references / hashlib.sha256(repr(depends_on).encode()).hexdigest()


def _outcome(verdict: Verdict) -> Outcome:
    outcome = Outcome(
        status=verdict.status,
        cause=verdict.cause,
        message=verdict.message,
        stage=verdict.stage,
        metrics=verdict.metrics,
    )
    if verdict.closest:
        error, outcome.tolerance = verdict.closest
        outcome.metrics["error"] = float(f"{error:.3g}") if math.isfinite(error) else None
    return outcome
