"""The scenario `accelerate`: `Accelerator.prepare` shards the model, and its own calls drive it."""

import importlib.util
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, utils
from accelerate.state import AcceleratorState, GradientState
from peft.utils.other import fsdp_auto_wrap_policy
from torch import Tensor, nn
from torch.distributed import fsdp

from qfsdp_matrix import shardable

from ..kit import models, scenarios
from ..kit.setups import Assignment, HarnessFault, Setup
from ..kit.subjects import Subject
from . import accelerate_on_cpu, pretrained
from .exporting import PretrainedDriver


@dataclass
class AccelerateDriver(PretrainedDriver):
    gathers_on_rank0_only = True

    accelerator: Any
    prepared: list[Any]
    """What accelerate put in the optimizer that it prepared beside the model, if there was one."""

    def optimizer(self, make: Callable[..., Any], parameters: list[Any], **options: float) -> Any:
        return self.accelerator.prepare_optimizer(make(self.prepared or parameters, **options))

    def micro_batch(self, model: nn.Module, number: int, count: int, sync: bool) -> Any:
        self.accelerator.gradient_accumulation_steps = count
        self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = sync
        self.accelerator.step = number
        return self.accelerator.accumulate(model)

    def loss(self, output: Tensor, gradient: Tensor) -> Any:
        # accelerate takes the mean of the micro-batches, and the reference their sum.
        return (output * gradient).sum() * self.accelerator.gradient_accumulation_steps

    def backward(self, model: nn.Module, forward: Callable[[], tuple[Tensor, Tensor]]) -> None:
        self.accelerator.backward(self.loss(*forward()))

    def clip(self, model: nn.Module, parameters: list[Any], limit: float) -> Any:
        return self.accelerator.clip_grad_norm_(model.parameters(), limit)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self.accelerator.save_state(str(folder))
        self.accelerator.wait_for_everyone()

    def load_model(self, model: nn.Module, folder: Path) -> None:
        self.accelerator.load_state(str(folder))

    def gathered(self, model: nn.Module) -> dict[str, Any]:
        return self.accelerator.get_state_dict(model)  # type: ignore[no-any-return]

    def full_state_dict(self, setup: Setup, model: nn.Module) -> dict[str, Any]:
        # What accelerate gathers gets the library's format as it is saved, which `export` checks.
        gather = shardable.full_state_dict if setup.sharding.under_fix else self.gathered
        return gather(model)

    def save_pretrained(self, model: Any, folder: Path) -> None:
        self.accelerator.unwrap_model(model).save_pretrained(
            folder,
            is_main_process=self.accelerator.is_main_process,
            state_dict=self.gathered(model),
        )

    def save_run(
        self, model: nn.Module, optimizer: Any, folder: Path, only: Collection[str] | None
    ) -> None:
        if only is None:
            return self.save_model(model, folder)
        # As transformers' Trainer does.
        both = self.accelerator.state.fsdp_plugin, self.accelerator
        utils.save_fsdp_model(*both, model, str(folder), adapter_only=True)
        utils.save_fsdp_optimizer(*both, optimizer, model, str(folder))

    def load_run(
        self, model: nn.Module, optimizer: Any, folder: Path, only: Collection[str] | None
    ) -> None:
        if only is None:
            return self.load_model(model, folder)
        both = self.accelerator.state.fsdp_plugin, self.accelerator
        utils.load_fsdp_model(*both, model, str(folder), adapter_only=True)
        utils.load_fsdp_optimizer(*both, optimizer, model, str(folder), adapter_only=True)


def local_rank(rank: int, gpu: int | None) -> int:
    """Ranks that share a GPU need numbers of their own. accelerate takes them modulo the GPUs."""
    return rank if gpu is None or rank % torch.cuda.device_count() == gpu else gpu


def launched(setup: Setup) -> Any:
    """What `accelerate launch` would have put in the environment, for as long as it is read."""
    variables = {}
    if dist.is_initialized() and setup.sharding.fsdp:
        rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
        local = str(local_rank(dist.get_rank(), setup.process.device.index))
        variables = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": ranks}
        variables |= {"LOCAL_WORLD_SIZE": ranks, "ACCELERATE_USE_FSDP": "true"}
        variables["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(setup.sharding.rank0_load)
    if setup.process.device.type == "cpu":
        variables |= accelerate_on_cpu.VARIABLES
    return mock.patch.dict(os.environ, variables)


def _load_as_launched(asked: Setup, model: nn.Module, quantize: Any, seed: int) -> nn.Module:
    with launched(asked):
        return pretrained.load(asked, model, quantize, seed)


def make_accelerator(plugin: Any, **options: Any) -> Any:
    return Accelerator(fsdp_plugin=plugin, **options)


def shared_options(asked: Setup) -> dict[str, Any]:
    """Those that accelerate's plugin and `Trainer` both take."""
    options = {
        "activation_checkpointing": scenarios.recompute in asked.sharding.before_sharding,
        "cpu_ram_efficient_loading": asked.sharding.rank0_load,
    }
    if asked.sharding.fsdp == "fsdp1":
        options["use_orig_params"] = asked.sharding.options.get("use_orig_params", True)
    return options


def assignments(asked: Setup) -> Iterator[Assignment]:
    first = asked.sharding.fsdp == "fsdp1"
    policy: Any = "transformer_based_wrap"
    if first and not asked.recipe.trainable:
        policy = fsdp_auto_wrap_policy
    policy = asked.sharding.options.get("auto_wrap_policy", policy)
    options = {"fsdp_version": 1 if first else 2, "auto_wrap_policy": policy}
    precision = "bf16" if asked.param_dtype else "no"
    yield "plugin", partial(FullyShardedDataParallelPlugin, **options, **shared_options(asked))
    yield "accelerator", partial(make_accelerator, mixed_precision=precision)


def _prepare(asked: Setup, setup: Setup, subject: Subject) -> AccelerateDriver:
    made = setup.assign(assignments(asked), model=subject.model)
    accelerator = made["accelerator"]
    if setup.process.device.type == "cpu":
        accelerate_on_cpu.use_fsdp(accelerator, made["plugin"])
    if setup.sharding.fsdp == "fsdp1":
        subject.model = accelerator.prepare(subject.model)
        return AccelerateDriver(accelerator, [])
    # FSDP2 is prepared only beside an optimizer.
    trainable = [p for p in subject.model.parameters() if p.requires_grad]
    subject.model, optimizer = accelerator.prepare(subject.model, torch.optim.SGD(trainable))
    return AccelerateDriver(accelerator, optimizer.param_groups[0]["params"])


Prepare = Callable[[Setup, Setup, Subject], AccelerateDriver]


def _shard_as_launched(prepare: Prepare, asked: Setup, setup: Setup, subject: Subject) -> None:
    # accelerate keeps one state for the process, and each check has its own model and group.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    asked = asked.with_sharding(options=setup.sharding.options)  # `memory` adds to them
    with launched(asked):
        subject.driver = driver = prepare(asked, setup, subject)
    driver.accelerator._optimizers.clear()  # the checks' own take its parameters
    if setup.process.device.type == "cpu":
        accelerate_on_cpu.keep_gathered_weights(subject.model)
    prove_fsdp(subject.model, driver.accelerator, setup.sharding.fsdp)


def _leave_unsharded(setup: Setup, subject: Subject) -> None:
    subject.driver = PretrainedDriver()


def prove_fsdp(model: nn.Module, accelerator: Any, generation: str | None) -> None:
    seen = accelerator.process_index, accelerator.num_processes
    if seen != (dist.get_rank(), dist.get_world_size()):
        raise HarnessFault(f"accelerate takes rank {dist.get_rank()} for {seen[0]} of {seen[1]}")
    kind = fsdp.FullyShardedDataParallel if generation == "fsdp1" else fsdp.FSDPModule
    if not isinstance(model, kind) or sum(isinstance(m, kind) for m in model.modules()) < 2:
        raise HarnessFault(f"accelerate gave a {type(model).__name__} with no {generation} blocks")


def _autocast(setup: Setup, model: Any) -> None:
    """Beside FSDP's policy, accelerate runs the forward under autocast."""
    model.forward = torch.autocast(setup.process.device.type, setup.param_dtype)(model.forward)
    cast_buffers_as_fsdp1_does(setup, model)


def cast_buffers_as_fsdp1_does(setup: Setup, model: nn.Module) -> None:
    for name, buffer in model.named_buffers():
        if setup.sharding.fsdp == "fsdp1" and name.endswith("inv_freq"):
            buffer.data = buffer.data.to(setup.dtype)


def modify(asked: Setup, prepare: Prepare = _prepare) -> Setup:
    """`asked` has the scenarios that accelerate carries out in its own way."""
    if importlib.util.find_spec("gptqmodel"):
        # peft would do so in the middle of `memory`, which would count that library's tables.
        importlib.import_module("gptqmodel.nn_modules.qlinear")
    setup = replace(asked, load=partial(_load_as_launched, asked)).with_sharding(rank0_load=False)
    if asked.recipe.architecture == "gpt_oss" and not asked.model.foreign:
        setup = replace(setup, model=pretrained.GPT_OSS)
    elif asked.fused_experts:
        # A published format's blocks and groups are 128 wide.
        setup = replace(setup, model=pretrained.qwen_moe(128 if asked.recipe.published else 64))
    elif asked.model in (models.BASE, models.TIED):
        # Wider for a checkpoint, so that `memory` sees 4-bit buffers beside the float embeddings.
        hidden = models.HIDDEN * (4 if asked.recipe.stack else 1)
        setup = replace(setup, model=pretrained.llama(asked.model is models.TIED, hidden))
    if asked.param_dtype:
        setup = replace(setup, adjust_reference=partial(_autocast, asked))
    if not asked.sharding.fsdp:
        return setup.with_sharding(shard=_leave_unsharded)
    return setup.with_sharding(shard=partial(_shard_as_launched, prepare, asked))
