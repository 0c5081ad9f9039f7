"""The lines that quantize and shard a model as a case does, for scripts and snippets alike."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace

import torch

from qfsdp_matrix.adapter import Adapter, BuiltIn, Recipe
from qfsdp_matrix.suite import Case

from .. import scenarios
from ..kit import sharding
from ..kit.setups import Assignment, Step, needs
from .printing import Printer, is_ours, spelled

STACKS = {"accelerate", "trainer", "diffusers"}


class Steps(Printer):
    """The lines take `model`, `blocks`, `calibrate` and `device` as given."""

    def __init__(self, case: Case, adapter: Adapter, recipe: Recipe, lora: bool = True) -> None:
        super().__init__(dist=torch.distributed, mp=torch.multiprocessing)
        self.case, self.recipe = case, scenarios.recipe_for(case.scenarios, recipe)
        # Scenarios take the layers of a model with no LoRA for a trainable recipe's.
        like = self.recipe if lora else replace(self.recipe, trainable=True)
        in_torch = [name for name in case.scenarios if name not in STACKS]
        self.setup = scenarios.apply(in_torch, scenarios.plain(case, adapter, like))
        self.calls = None
        """None for an adapter from elsewhere, whose source is not ours to print."""
        if isinstance(adapter, BuiltIn) and is_ours(adapter):
            self.calls = adapter.calls(self.recipe)

    def each(self, steps: Iterable[Step]) -> list[str]:
        given = {"dtype": str(self.setup.dtype), "stage": "dist.get_rank() // 2"}
        given["forward"] = "lambda: model(batch(dist.get_rank()))"
        return [self.call(step, *(given.get(n, n) for n in needs(step))) for step in steps]

    def _inlined(self, step: Step, target: str = "") -> str:
        """Its body, with its options spelled out, and `target` in place of its `return`."""
        function, options = getattr(step, "func", step), []
        for name, value in getattr(step, "keywords", {}).items():
            options += [f"{name}={self._inlined(value) if callable(value) else self.value(value)}"]
        if not is_ours(function):
            return target + spelled(self.value(function), [*needs(step), *options])
        code = re.sub(r"(?m)^return ", target, self.body(function))
        if call := re.search(r"(?m)^( *)(.*)\((.*)\*\*options\)$", code):
            arguments = [*call[3].split(", ")[:-1], *options]
            code = code.replace(call[0], textwrap.indent(spelled(call[2], arguments), call[1]))
        return code.removesuffix("\nmodel = model")

    def assign(self, assignments: Iterable[Assignment]) -> list[str]:
        return [self._inlined(step, f"{name} = ") for name, step in assignments]

    def quantize(self, sharded: bool = False) -> list[str]:
        for_fsdp1 = self.case.fsdp == "fsdp1"
        if not self.calls:
            method = "after_shard" if sharded else "for_fsdp1" if for_fsdp1 else "before_shard"
            return [f"model = adapter.quantize_{method}(model, recipe, calibrate)"]
        call = self.calls.quantizer(sharded, for_fsdp1)
        arguments = ("model", "calibrate") if self.calls.calibrates else ("model",)
        return [f"model = {self.call(call, *arguments)}"] if call else []

    def config(self) -> str:
        own = self.calls and self.calls.quantization_config
        return self.call(own) if own else "adapter.quantization_config(recipe)"

    def optimizer(self, kind: str, rate: str, target: str = "optimizer = ") -> list[str]:
        made = f'adapter.optimizer("{kind}", recipe)(trainable, lr={rate})'
        if self.calls:
            made = self.call(self.setup.optimizer(kind), "trainable", f"lr={rate}")
        return ["trainable = [p for p in model.parameters() if p.requires_grad]", target + made]

    def after_step(self) -> list[str]:
        if not self.calls:
            return ["adapter.after_step(model, recipe)"]
        return self.each(filter(None, [self.calls.after_step]))

    def shard(self) -> list[str]:
        how = self.setup.sharding
        mesh = [("mesh", how.make_mesh)] if how.fsdp == "fsdp2" or how.mesh_names else []
        return self.assign([*mesh, *sharding.assignments(how, how.rank0_load)])
