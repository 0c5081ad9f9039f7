"""Runs a float model once in the ranks' parent, so that no fork pays for torch's lazy set-up."""

import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from qfsdp_matrix.adapter import Adapter, Calibrate, Recipe
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.results.ids import GENERATIONS, Case
from qfsdp_matrix.runner import torch_private
from qfsdp_matrix.suite import Job


class _Understudy(Adapter):
    name = "rehearsal"
    recipes = (Recipe("float", trainable=True, saves_memory=False, quantizes=False),)

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        return model

    quantize_after_shard = quantize_before_shard


def rehearse(scenarios: frozenset[str] = frozenset()) -> None:
    suite = plugins.suite()
    for generation in GENERATIONS:
        _rehearse(generation, suite.roles.scenario)
    for scenario in scenarios.intersection(suite.rehearsed_scenarios):
        _rehearse(GENERATIONS[-1], scenario)


@cache
def _rehearse(generation: str, scenario: str) -> None:
    suite, adapter = plugins.suite(), _Understudy()
    case = Case(adapter.name, adapter.recipes[0].name, generation, "before", scenario, 1)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(case, 1, 0, 0, None, Path(folder, "case"), Path(folder, "references"))
        trial = suite.trial(
            job, 0, adapter, adapter.recipes[0], torch.device("cpu"), lambda *_: None
        )
        for check in suite.rehearsed_checks:
            trial.prepare(check)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            for check in suite.rehearsed_checks:
                trial.run(check)
        finally:
            dist.destroy_process_group()
            torch_private.forget_process_group()
