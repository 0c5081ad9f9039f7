"""Runs a float model once in the ranks' parent, so that no fork pays for torch's lazy set-up."""

import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from qfsdp_matrix import locators
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.results.ids import GENERATIONS, Case
from qfsdp_matrix.runner import torch_private
from qfsdp_matrix.suite import Job


def warm_up(scenarios: frozenset[str] = frozenset()) -> None:
    suite = plugins.suite()
    for generation in GENERATIONS:
        _run_once(generation, suite.roles.scenario)
    for scenario in scenarios.intersection(suite.warm_up_scenarios):
        _run_once(GENERATIONS[-1], scenario)


@cache
def _run_once(generation: str, scenario: str) -> None:
    suite = plugins.suite()
    adapter = locators.load(plugins.control_locator())()
    case = Case(adapter.name, adapter.recipes[0].name, generation, "before", scenario, 1)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(case, 1, 0, 0, None, Path(folder, "case"), Path(folder, "references"))
        trial = suite.trial(
            job, 0, adapter, adapter.recipes[0], torch.device("cpu"), lambda *_: None
        )
        for check in suite.warm_up_checks:
            trial.prepare(check)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            for check in suite.warm_up_checks:
                trial.run(check)
        finally:
            dist.destroy_process_group()
            torch_private.forget_process_group()
