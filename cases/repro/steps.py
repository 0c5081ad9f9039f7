"""The lines that quantize and shard a model as a case does, for scripts and snippets alike."""

from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.adapter import BuiltIn
from qfsdp_matrix.suite import Case

from .. import scenarios
from ..kit.building import load_from_rank0
from ..kit.setups import Setup, Sharding, Step, needs
from ..kit.sharding import adapter_layers, wrap_these
from ..stacks import accelerate_scenario
from .printing import Printer, indent, spelled

NAMES = {"torch": torch, "dist": dist, "nn": nn, "fsdp": fsdp}


class Steps(Printer):
    """The lines take `model`, `blocks`, `calibrate` and `device` as given."""

    def __init__(self, case: Case, adapter: Adapter, recipe: Recipe, lora: bool = True) -> None:
        super().__init__()
        self.case, self.recipe = case, scenarios.recipe_for(case.scenarios, recipe)
        self.framework = accelerate_scenario.framework(case.scenarios)
        sharding = Sharding(case.fsdp, case.order or "before")
        # Scenarios take the layers of a model with no LoRA for a trainable recipe's.
        like = self.recipe if lora else replace(self.recipe, trainable=True)
        plain = Setup(adapter, like, sharding=sharding, world_size=case.world_size or 1)
        in_torch = [name for name in case.scenarios if name not in (self.framework, "diffusers")]
        self.setup = scenarios.apply(in_torch, plain)
        self.calls = None
        """None for an adapter from elsewhere, whose source is not ours to print."""
        if isinstance(adapter, BuiltIn) and type(adapter).__module__.startswith("qfsdp_adapters."):
            self.calls = adapter.calls(self.recipe)

    def step(self, step: Step) -> str:
        given = {"dtype": str(self.setup.dtype), "stage": "dist.get_rank() // 2"}
        given["forward"] = "lambda: model(batch(dist.get_rank()))"
        return self.call(step, *(given.get(name, name) for name in needs(step)))

    def each(self, steps: Iterable[Step]) -> list[str]:
        return [self.step(step) for step in steps]

    def quantize(self, sharded: bool = False) -> list[str]:
        for_fsdp1 = self.case.fsdp == "fsdp1"
        if not self.calls:
            method = "after_shard" if sharded else "for_fsdp1" if for_fsdp1 else "before_shard"
            return [f"model = adapter.quantize_{method}(model, recipe, calibrate)"]
        if not (call := self.calls.quantizer(sharded, for_fsdp1)):
            return []
        arguments = ("model", "calibrate") if self.calls.calibrates else ("model",)
        return [f"model = {self.call(call, *arguments)}"]

    def optimizer(self, kind: str, *arguments: str) -> str:
        if not self.calls:
            return spelled(f'adapter.optimizer("{kind}", recipe)', [*arguments])
        return self.call(self.setup.optimizer(kind), *arguments)

    def after_step(self) -> list[str]:
        if not self.calls:
            return ["adapter.after_step(model, recipe)"]
        return [self.call(self.calls.after_step, "model")] if self.calls.after_step else []

    def shard(self) -> list[str]:
        sharding, lines = self.setup.sharding, []
        first, names = sharding.fsdp == "fsdp1", sharding.mesh_names
        if names:
            lines.append(f'names = "{names[0]}", "{names[1]}"')
            shape = "(dist.get_world_size() // 2, 2), mesh_dim_names=names"
            lines.append(f"mesh = dist.init_device_mesh(device.type, {shape})")
        elif not first:
            lines.append("mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))")
        broadcasts = sharding.rank0_load and not first
        if broadcasts:
            lines.append("state = model.state_dict() if dist.get_rank() == 0 else {}")
        lines += [f"model = {call}" for call in self.each(sharding.before_sharding)]
        lines.append("units = [model.get_submodule(name) for name in blocks]")
        if sharding.adapters_apart and not self.setup.recipe.trainable:
            lines.append(f"units += {self.call(adapter_layers, 'model')}")
        mesh = 'mesh["dp"]' if sharding.on_a_sub_mesh else "mesh"
        options = {
            name: self.step(value) if callable(value) else self.value(value)
            for name, value in sharding.options.items()
        }
        if first:
            options = {"device_id": "device", "use_orig_params": "True"} | options
            options["auto_wrap_policy"] = self.call(wrap_these, "units")
            options |= {"device_mesh": mesh} if names else {}
            options |= {"sync_module_states": "True"} if sharding.rank0_load else {}
        keywords = [f"{name}={value}" for name, value in options.items()]
        if first:
            wrap = spelled("fsdp.FullyShardedDataParallel", ["model", *keywords])
            return [*lines, f"model = {wrap}"]
        each = spelled("fsdp.fully_shard", ["unit", f"mesh={mesh}", *keywords])
        lines += ["for unit in (*units, model):", *indent([each])]
        return [*lines, self.call(load_from_rank0, "model", "state")] if broadcasts else lines
