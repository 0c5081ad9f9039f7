"""One rank's part in a job: it makes the kit's set-up, and runs the kit's checks on it."""

import hashlib
import math
import os
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qfsdp_matrix.adapter import Adapter, BuiltIn, Recipe
from qfsdp_matrix.suite import Announce, Case, Job, Outcome, SubjectError

from . import scenarios
from .kit import building
from .kit.check import Check
from .kit.checks import CHECKS
from .kit.judging import Reference, judge, run_reference
from .kit.op_checks import OP_CHECKS
from .kit.setups import Process, Setup
from .kit.verdict import Verdict
from .stacks import accelerate_scenario as accelerate
from .stacks import own_model
from .stages import Stages


class KitTrial:
    def __init__(
        self, job: Job, rank: int, adapter: Adapter, recipe: Recipe, device: Any, announce: Announce
    ) -> None:
        self._job, self._rank, self._device = job, rank, device
        recipe = scenarios.recipe_for(job.case.scenarios, recipe)
        self._adapter, self._recipe = adapter, recipe
        self._stages = Stages(announce)
        self._checks = OP_CHECKS if job.case.is_op else CHECKS
        self._expected: dict[str, Reference] = {}

    def prepare(self, check: str) -> None:
        self._stages.enter("reference")
        if self._cannot_be_saved:
            return
        file = self._shared_reference(self._checks[check])
        if file is None:
            self._expected[check] = run_reference(self._checks[check], self._setup, SubjectError)
        elif self._rank == 2 * self._setup.stage and not file.exists():  # its stage's first
            file.parent.mkdir(exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            torch.save(run_reference(self._checks[check], self._setup, SubjectError), draft)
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
        try:
            return _outcome(judge(self._checks[check], setup, reference, verdict))
        except SubjectError as error:
            if not setup.sharding.fsdp and setup.param_dtype:
                return Outcome(status="untested", message="only an imitation of the policy raised")
            if verdict.status == "wrong" and not reference.failure:
                error.earlier = _outcome(verdict)
            error.metrics = verdict.metrics
            raise

    @property
    def _cannot_be_saved(self) -> bool:
        setup = self._setup
        return setup.prequantized and not setup.can_be_saved

    @cached_property
    def _plain(self) -> Setup:
        """Before the case's scenarios, and a user's model, have changed it."""
        job, case = self._job, self._job.case
        # Without one, the two generations can share their references.
        has_own_call = _has_a_call_for_fsdp1(self._adapter, self._recipe)
        return replace(
            scenarios.plain(case, self._adapter, self._recipe),
            process=Process(
                self._rank, job.step, self._device, job.scratch, self._stages.under_test
            ),
            seed=job.seed,
            for_fsdp1=has_own_call and case.fsdp == "fsdp1",
        )

    @cached_property
    def _setup(self) -> Setup:
        setup, case = self._plain, self._job.case
        if self._job.model and not case.is_op:
            with setup.under_test():
                accelerated = bool(accelerate.framework(case.scenarios))
                setup = own_model.modify(setup, self._job.model, accelerated)
        return scenarios.apply(case.scenarios, setup)

    def _shared_reference(self, check: Check) -> Path | None:
        """The file in which rank 0 leaves the reference, for its peers and for like cases."""
        case = self._job.case
        # An op's weights are under test themselves, and a user's model would fill the disk.
        if case.is_op or self._job.model:
            return None
        key = (
            case.backend,
            self._recipe,
            check.expect.__module__,
            check.expect.__qualname__,
            reference_key(self._setup.for_reference(check.gradients), self._plain, case),
        )
        return self._job.references / hashlib.sha256(repr(key).encode()).hexdigest()


def _has_a_call_for_fsdp1(adapter: Adapter, recipe: Recipe) -> bool:
    method = type(adapter).quantize_for_fsdp1
    if isinstance(adapter, BuiltIn) and method is BuiltIn.quantize_for_fsdp1:
        return adapter.calls(recipe).for_fsdp1 is not None
    return method is not Adapter.quantize_for_fsdp1


def reference_key(setup: Setup, plain: Setup, case: Case) -> dict[str, object]:
    """Equal for two cases only if their references are given equal set-ups.

    It goes through every field, so a new one counts with no change here. Functions cannot be
    compared, so a case whose scenario put one in keeps its reference to itself.
    """
    key: dict[str, object] = {}
    for name in (field.name for field in fields(setup)):
        value = getattr(setup, name)
        if isinstance(value, bool | int | float | str | torch.dtype | None):
            key[name] = value
        elif name == "sharding":
            key[name] = value.fsdp, value.order  # all that `for_reference` leaves of it
        elif name == "model":
            key[name] = value.name
        elif value != getattr(plain, name):
            key[name] = case.id
    return key


def _outcome(verdict: Verdict) -> Outcome:
    outcome = Outcome.model_validate(verdict, from_attributes=True)
    if verdict.closest:
        error, outcome.tolerance = verdict.closest
        outcome.metrics["error"] = float(f"{error:.3g}") if math.isfinite(error) else None
    return outcome
