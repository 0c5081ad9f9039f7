"""One rank's part in a case: it builds the models that the checks compare."""

import gc
import hashlib
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from qfsdp_matrix import Adapter, registry
from qfsdp_matrix.results import Outcome
from qfsdp_matrix.suite import Announce, Job, SubjectError

from . import models, own_model
from .data import Data, derive_seed
from .lora import add_lora
from .scenarios import SCENARIOS
from .sharding import Sharder, sum_gradients_like_fsdp2
from .subjects import Subject
from .verdict import Verdict, tolerance


class Stages:
    """Says where a rank is, and whose fault an exception there is."""

    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._current = ("", False)

    def enter(self, name: str, shared: bool = False) -> None:
        self._current = name, shared
        self._announce(name, shared)

    @contextmanager
    def under_test(self, name: str | None = None, shared: bool = False) -> Iterator[None]:
        """An exception inside is the subject's. One outside any such block is the harness's."""
        outer = self._current
        if name:
            self.enter(name, shared)
        try:
            yield
        except SubjectError:
            raise
        except BaseException as error:
            raise SubjectError from error
        self.enter(*outer)


def quantized_by(method: Callable[..., Any], *arguments: Any) -> nn.Module:
    model = method(*arguments)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the adapter must return the model, and it returned {model!r}")
    return model


class Trial:
    def __init__(
        self, job: Job, rank: int, adapter: Adapter, device: torch.device, announce: Announce
    ) -> None:
        case = job.case
        assert case.fsdp and case.scenario and case.world_size
        self.job, self.rank, self.adapter, self.device = job, rank, adapter, device
        self.scenario = SCENARIOS[case.scenario]
        self.recipe = registry.recipe_named(adapter.recipes, case.recipe)
        self.stages = Stages(announce)
        self.model_dtype: torch.dtype = getattr(torch, self.recipe.dtype)
        self.dtype = self.scenario.param_dtype or self.model_dtype
        # Mixed precision has no single unsharded equal: a library may round before or after.
        reordered = self.scenario.tensor_parallel or self.scenario.param_dtype is not None
        self.output_tolerance = tolerance(self.dtype, reordered)
        self.gradient_tolerance = max(tolerance(d, True) for d in (self.dtype, self.model_dtype))
        self.source = self._source(rank)
        self._sources = sorted({self._source(other) for other in range(case.world_size)})
        # A checkpoint's later launches only load it, which compiling takes no part in.
        sharding = replace(self.scenario, compile=False) if job.step else self.scenario
        self._sharder = Sharder(case.fsdp, sharding, device)
        self._expected: dict[str, Any] = {}
        self._no_reference: dict[str, str] = {}
        self._loaded_on_rank0: list[nn.Module] = []

    def prepare(self, check: str) -> None:
        self.stages.enter("reference")
        case, module = self.job.case, _module(check)
        packed = case.fsdp == "fsdp1" and (
            type(self.adapter).quantize_for_fsdp1 is not Adapter.quantize_for_fsdp1
        )
        # Everything that the reference depends on. Cases that agree on it share the result.
        scenario = self.scenario
        precision = scenario.param_dtype and (scenario.param_dtype, case.order)
        key = case.backend, case.recipe, scenario.model, case.world_size, self._sources, check
        summing = check in ("backward", "optimizer") and case.fsdp
        name = hashlib.sha256(repr((key, packed, precision, summing)).encode()).hexdigest()
        file = self.job.references / name
        if file.exists():
            self._expected[check] = torch.load(file, weights_only=False)
        else:
            try:
                with self.stages.under_test():
                    self._expected[check] = module.expect(self)
            except SubjectError as error:
                if not scenario.param_dtype:
                    raise
                # This reference only imitates the policy, so its failure proves nothing.
                self._no_reference[check] = repr(error.__cause__)
                return
            if self.rank == 0 and self.job.model is None:  # a user's model would fill the disk
                file.parent.mkdir(exist_ok=True)
                draft = file.with_suffix(f".{os.getpid()}")
                torch.save(self._expected[check], draft)
                draft.replace(file)
        if scenario.rank0_load and self.rank == 0 and case.order == "before":
            self._loaded_on_rank0.append(self.reference().model)

    def run(self, check: str) -> Outcome:
        self.stages.enter(check)
        verdict = Verdict()
        if failure := self._no_reference.get(check):
            subject = self.sharded()
            with self.stages.under_test():
                subject.output(self.source, 0)
            verdict.untested(f"it runs, but no mixed-precision reference does: {failure}")
        else:
            _module(check).verify(self, self._expected.pop(check), verdict)
        return verdict.outcome()

    def float_model(self, other_weights: bool = False) -> Subject:
        """The model as the adapter is given it, with the batches of every rank."""
        if self.job.model:
            gc.collect()  # hooks and FSDP's state keep the last model in a cycle
        torch.manual_seed(derive_seed(self.job.seed, other_weights))
        with self.stages.under_test():
            model = self._blueprint.build()
        if other_weights and self.job.model:
            own_model.disturb(model)
        if not self.recipe.trainable:
            model = add_lora(model)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                # Exact in both dtypes, so it cannot matter whether a library casts or quantizes
                # first.
                parameter.data = self.rounded(parameter.data)
        data = Data(self._blueprint.sample, self.job.seed, self.device)
        return Subject(model.to(self.device), self.adapter, data, self._sources, self.model_dtype)

    def rounded(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.dtype).to(self.model_dtype)

    def reference(self, quantize: bool = True) -> Subject:
        """The same recipe on the unsharded model. Only `expect` may ask for it."""
        subject = self.float_model()
        shapes = {name: p.shape for name, p in subject.parameters().items()}
        blocks = models.blocks(subject.model)
        mixed = replace(subject, dtype=self.dtype, cast=shapes if self.scenario.param_dtype else {})
        if quantize:
            # A model that is already sharded calibrates under its mixed-precision policy.
            calibrating = mixed if self.job.case.order == "after" else subject
            with self.stages.under_test("reference", shared=True):
                self._quantize(calibrating, sharded=False)
            mixed.model = calibrating.model
        if self.job.case.fsdp == "fsdp2":
            sum_gradients_like_fsdp2(mixed.model, blocks)
        return mixed

    def sharded(self, other_weights: bool = False, quantize: bool = True) -> Subject:
        """A new model, quantized and sharded in the case's order."""
        loading = self.scenario.rank0_load and not other_weights and quantize
        before = self.job.case.order == "before"
        subject = self.float_model(other_weights or (loading and self.rank != 0))
        subject.sources = [self.source]
        blocks = models.blocks(subject.model)
        standard = quantize and not other_weights

        if quantize and before:
            with self.stages.under_test("quantize", standard):
                self._quantize(subject, sharded=False)
            if loading and self.rank == 0:
                # As from a quantized checkpoint: untouched by the other ranks' stand-in weights.
                subject.model = self._loaded_on_rank0.pop()
        with self.stages.under_test("shard", standard):
            self._shard(subject, blocks, loading)
            if self.scenario.warm:
                subject.backward("warm")
                subject.model.zero_grad()
        if quantize and not before:
            with self.stages.under_test("quantize", standard):
                self._quantize(subject, sharded=True)
        return subject

    def _shard(self, subject: Subject, blocks: list[str], loading: bool) -> None:
        broadcast = loading and self.job.case.fsdp == "fsdp2"
        state = subject.model.state_dict() if broadcast and self.rank == 0 else {}
        subject.model = self._sharder.shard(subject.model, blocks, sync=loading)
        subject.dtype = self.dtype
        if broadcast:
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(subject.model, state, options=options)

    def _quantize(self, subject: Subject, sharded: bool) -> None:
        method = self.adapter.quantize_before_shard
        if sharded:
            method = self.adapter.quantize_after_shard
        elif self.job.case.fsdp == "fsdp1":
            method = self.adapter.quantize_for_fsdp1
        torch.manual_seed(self.job.seed)
        subject.model = quantized_by(method, subject.model, self.recipe, subject.calibrate)

    def _source(self, rank: int) -> int:
        """Whose batches a rank runs. A tensor-parallel pair runs the same ones."""
        if self.scenario.same_data:
            return 0
        return rank // 2 if self.scenario.tensor_parallel else rank

    @cached_property
    def _blueprint(self) -> models.Blueprint:
        if self.job.model:
            return own_model.blueprint(self.job.model)
        return models.MODELS[self.scenario.model](self.job.case.world_size or 1)


def _module(check: str) -> Any:
    return importlib.import_module(f".checks.{check}", __package__)
