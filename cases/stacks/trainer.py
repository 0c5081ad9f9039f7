"""The scenario `trainer`: transformers' `Trainer` shards the model, steps it, saves and resumes.

The checks look at the model between steps, so they call the methods that `Trainer.train` does, in
its place. Some of those are private. Tested on transformers 5.27.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
import transformers
from accelerate import FullyShardedDataParallelPlugin
from torch import Tensor, nn

from ..kit.setups import Assignment, Setup
from ..kit.subjects import Subject
from . import accelerate_on_cpu, accelerated
from .accelerated import AccelerateDriver


class CheckedTrainer(transformers.Trainer):  # type: ignore[misc]
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.use_cpu:
            plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            accelerate_on_cpu.use_fsdp(self.accelerator, plugin)
            self.is_fsdp_enabled = True

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], **unused: Any) -> Any:
        return inputs["loss"]()


@dataclass
class TrainerDriver(AccelerateDriver):
    """`Trainer`'s checkpoints leave out the base of a peft model. Its accelerator saves that."""

    trainer: Any

    def backward(self, model: nn.Module, forward: Callable[[], tuple[Tensor, Tensor]]) -> None:
        self.trainer.current_gradient_accumulation_steps = 1  # `loss` allows for the micro-batches
        self.trainer.training_step(model, {"loss": lambda: self.loss(*forward())})

    def clip(self, model: nn.Module, parameters: list[Any], limit: float) -> Any:
        self.trainer.args.max_grad_norm = limit
        return self.trainer._clip_grad_norm(model)

    def save_pretrained(self, model: Any, folder: Path) -> None:
        self.trainer.save_model(str(folder))

    def save_run(
        self, model: nn.Module, optimizer: Any, folder: Path, only: Collection[str] | None
    ) -> None:
        if only is None and self._has_adapters():
            return self.save_model(model, folder)
        self.trainer.optimizer, self.trainer.args.output_dir = optimizer, str(folder)
        self.trainer._save_checkpoint(model, trial=None)
        self.accelerator.wait_for_everyone()

    def load_run(
        self, model: nn.Module, optimizer: Any, folder: Path, only: Collection[str] | None
    ) -> None:
        if only is None and self._has_adapters():
            return self.load_model(model, folder)
        checkpoint = transformers.trainer_utils.get_last_checkpoint(folder)
        self.trainer.optimizer = optimizer
        self.trainer._load_from_checkpoint(checkpoint, model)
        self.trainer._load_optimizer_and_scheduler(checkpoint)

    def _has_adapters(self) -> bool:
        return isinstance(self.accelerator.unwrap_model(self.trainer.model), peft.PeftModel)


def make_config(**options: Any) -> dict[str, Any]:
    return dict(**options)


def make_arguments(fsdp_config: dict[str, Any], **options: Any) -> Any:
    return transformers.TrainingArguments(fsdp=True, fsdp_config=fsdp_config, **options)


def assignments(asked: Setup, **own: Any) -> Iterator[Assignment]:
    options = accelerated.shared_options(asked)
    if first := asked.sharding.fsdp == "fsdp1":
        options["sync_module_states"] = asked.sharding.rank0_load
    yield "fsdp_config", partial(make_config, version=1 if first else 2, **options)
    yield "arguments", partial(make_arguments, bf16=bool(asked.param_dtype), **own)


def _prepare_with_trainer(asked: Setup, setup: Setup, subject: Subject) -> AccelerateDriver:
    steps = assignments(
        asked,
        output_dir=str(setup.process.folder),
        use_cpu=setup.process.device.type == "cpu",
        optim="sgd",
        report_to="none",
    )
    trainer = CheckedTrainer(subject.model, setup.assign(steps)["arguments"])
    subject.model, _ = trainer._prepare_for_training(1, None, resume_from_checkpoint=None)
    groups = trainer.optimizer.param_groups
    return TrainerDriver(trainer.accelerator, [p for g in groups for p in g["params"]], trainer)


def with_trainer(asked: Setup) -> Setup:
    setup = accelerated.modify(asked, _prepare_with_trainer)
    storage = getattr(asked.config(), "bnb_4bit_quant_storage", None)
    has_float_storage = storage is not None and storage.is_floating_point
    if asked.sharding.fsdp == "fsdp1" and has_float_storage and not asked.param_dtype:
        # Unasked, `Trainer` makes the storage's dtype FSDP1's mixed precision, with no autocast.
        imitate = partial(accelerated.cast_buffers_as_fsdp1_does, asked)
        return replace(setup, param_dtype=storage, adjust_reference=imitate)
    return setup
