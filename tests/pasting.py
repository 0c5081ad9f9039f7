"""Runs the lines that `recommend` prints, on real ranks, and holds them to the `forward` check."""

import copy
import multiprocessing
import os
import re
import tempfile
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from qfsdp_cases import scenarios
from qfsdp_cases.kit import building, models
from qfsdp_cases.kit.checks import forward
from qfsdp_cases.kit.setups import Process
from qfsdp_cases.kit.verdict import Verdict


def _setup(case, adapter, rank):
    recipe = next(recipe for recipe in adapter.recipes if recipe.name == case.recipe)
    recipe = scenarios.recipe_for(case.scenarios, recipe)
    plain = scenarios.plain(case, adapter, recipe)
    setup = replace(plain, process=Process(rank), for_fsdp1=case.fsdp == "fsdp1")
    return scenarios.apply(case.scenarios, setup)


def _by_hand(setup, subject, code):
    if setup.sharding.order == "after":
        subject.dtype = setup.dtype
    names = {"model": subject.model, "blocks": models.block_names(subject.model)}
    names |= {"device": setup.process.device, "calibrate": subject.calibrate}
    names |= {"adapter": setup.adapter, "recipe": setup.recipe}
    torch.manual_seed(setup.seed)
    *alone, together = re.split("# Call init_process_group only here.*", code)
    if setup.sharding.rank0_load and setup.process.rank:
        for parameter in subject.model.parameters():
            parameter.data *= 3
    own, subject.sources = subject.sources, setup.sources
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        exec("".join(alone), names)
    subject.sources = own
    exec(together, names)
    subject.model = names["model"]


def _with_accelerate(setup, subject, code):
    import transformers
    from accelerate import Accelerator, PartialState

    from qfsdp_cases.stacks import accelerate_on_cpu, accelerated, reloading, trainer

    class OnlyPrepares(trainer.CheckedTrainer):
        def train(self):
            self._prepare_for_training(1, None, resume_from_checkpoint=None)
            names.update(model=self.model, accelerator=self.accelerator)

    def on_a_cpu(**options):
        accelerator = Accelerator(**options)
        accelerate_on_cpu.use_fsdp(accelerator, options["fsdp_plugin"])
        return accelerator

    saved, folder = subject.model, tempfile.TemporaryDirectory()
    if setup.prequantized and not setup.recipe.published:
        saved = reloading.reload(setup, saved, quantization_config=setup.config())
    reloading.write(setup, saved, folder.name, published=setup.recipe.published)
    names = {"name": folder.name, "calibrate": subject.calibrate, "dataset": None}
    told = {"Accelerator": on_a_cpu, "PartialState": lambda: PartialState(cpu=True)}
    arguments = partial(transformers.TrainingArguments, folder.name, use_cpu=True)
    with (
        accelerated.launched(setup),
        mock.patch.multiple("accelerate", **told),
        mock.patch.multiple("transformers", Trainer=OnlyPrepares, TrainingArguments=arguments),
    ):
        exec(code, names)
    subject.model = names["model"]
    accelerated.prove_fsdp(subject.model, names["accelerator"], setup.sharding.fsdp)


def _with_diffusers(setup, subject, code):
    with tempfile.TemporaryDirectory() as folder:
        subject.model.save_pretrained(folder)
        names = {"name": folder, "blocks": models.block_names(subject.model)}
        names["device"] = setup.process.device
        exec(code, names)
    subject.model = names["model"]


def _rank(case, adapter, code, rank, folder):
    real = _setup(case, adapter, rank)

    def as_peft_starts(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.zero_()

    unsharded = (
        replace(real, after_loading=(*real.after_loading, as_peft_starts)) if real.load else real
    )
    expected = forward.expect(unsharded.for_reference(gradients=False))
    paste = _with_accelerate if real.load else _by_hand
    if "diffusers" in case.scenarios:
        paste = _with_diffusers
    # The kit builds the float model, and all the rest is the snippet's doing.
    idle = copy.copy(real.adapter)
    for call in ("quantize_before_shard", "quantize_after_shard", "quantize_for_fsdp1"):
        setattr(idle, call, lambda model, recipe, calibrate: model)
    pasted = replace(
        real,
        adapter=idle,
        load=real.load and (lambda model, quantize, seed: model),
        after_loading=(),
        rounding=building.rounding(real),
    ).with_sharding(
        after_quantizing=(),
        after_sharding=(),
        rank0_load=False,
        shard=lambda _, subject: paste(real, subject, code),
    )
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=case.world_size)
    forward.verify(pasted, expected, verdict := Verdict())
    dist.barrier()
    return "" if verdict.status == "pass" else verdict.message


def _report(case, adapter, code, rank, folder):
    try:
        said = _rank(case, adapter, code, rank, folder)
    except Exception:
        said = traceback.format_exc()
    Path(folder, f"rank{rank}").write_text(said)
    os._exit(0)


def problem(case, adapter, code):
    """Empty if the lines work. Call it in a process that has run no torch op."""
    context, ranks = multiprocessing.get_context("fork"), range(case.world_size)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_report, args=(case, adapter, code, r, folder)) for r in ranks
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
        files = (Path(folder, f"rank{rank}") for rank in ranks)
        return max((f.read_text() if f.exists() else "a rank died" for f in files), key=len)
