"""Runs a float model once in the ranks' parent, so that no fork pays for torch's lazy set-up."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe, torch_private
from qfsdp_matrix.ids import GENERATIONS, Case
from qfsdp_matrix.suite import Job

from .trial import Trial


class _Understudy(Adapter):
    name = "rehearsal"
    recipes = (Recipe("float", trainable=True, saves_memory=False, quantizes=False),)

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        return model

    quantize_after_shard = quantize_before_shard


def rehearse_checks(folder: Path, compile: bool) -> None:
    checks = ("optimizer", "memory", "checkpoint")
    for generation in GENERATIONS:
        scenario = "compile" if compile and generation == "fsdp2" else "base"
        case = Case("rehearsal", "float", generation, "before", scenario, 1)
        job = Job(case, 1, 0, 0, None, folder / generation, folder / "references")
        trial = Trial(job, 0, _Understudy(), torch.device("cpu"), lambda *_: None)
        for check in checks:
            trial.prepare(check)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for check in checks:
            trial.run(check)
        dist.destroy_process_group()
    torch_private.forget_process_group()
