"""The `doctor` command: what is installed, and what can run here."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from qfsdp_matrix.adapter import Recipe
from qfsdp_matrix.commands.session import Session
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plugins import Backend
from qfsdp_matrix.planning.settings import Execution, Selection
from qfsdp_matrix.report.answers import terminal
from qfsdp_matrix.results.cells import Environment
from qfsdp_matrix.runner.environment import obstacle


def _all_obstacles(backend: Backend, recipe: Recipe, here: Environment) -> str | None:
    """Also what would still be missing with a fit GPU."""
    gpu = max(here.gpu_capability or (0, 0), recipe.cuda_capability or (0, 0))
    fit = here.model_copy(update={"gpu_capability": gpu})
    reasons = dict.fromkeys(obstacle(backend, recipe, each) for each in (fit, here))
    return "; and it ".join(filter(None, reasons)) or None


def main(args: argparse.Namespace) -> int:
    """Each backend is really imported, in a process of its own, and the control really runs."""
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(Matrix(Selection()), Execution(), Path(scratch))
        env, config = session.environment, session.config
        launcher = config.hosts.launcher
        terminal.note(f"python {env.python}, torch {env.packages['torch']}")
        terminal.note(f"device: {env.device} ({env.gpu or env.cpu}), over {env.collectives}")
        terminal.note(f"processor features: {' '.join(env.cpu_features) or 'none of note'}")
        terminal.note(f"launcher: {launcher}, with up to {config.max_ranks} ranks a case")
        with session.worker() as worker:
            for backend in session.matrix.backends.values():
                versions = [env.packages[p] for p in backend.packages if p in env.packages]
                terminal.note(f"\n{' '.join([backend.name, *versions])}")
                groups = defaultdict(list)
                for recipe in backend.recipes.values():
                    groups[_all_obstacles(backend, recipe, env)].append(recipe.name)
                if None in groups and (failure := worker.import_failure(backend)):
                    groups[f"it fails to import: {failure.message}"] = groups.pop(None)
                for reason, recipes in groups.items():
                    said = f"run {' '.join(recipes)}"
                    terminal.note(f"  cannot {said}: {reason}" if reason else f"  can {said}")
                if backend.name == session.matrix.suite.roles.control and None in groups:
                    ranks = min(2, config.max_ranks)
                    outcome = session.try_the_control(worker, ranks)
                    terminal.note(f"  a step on {ranks} ranks: {outcome.status} {outcome.message}")
        control = session.matrix.backends[session.matrix.suite.roles.control]
        for scenario, packages in session.matrix.suite.packages.items():
            reason = obstacle(control, next(iter(control.recipes.values())), env, packages)
            found = ", ".join(f"{name} {env.packages.get(name)}" for name in packages)
            terminal.note(f"\nthe scenario {scenario}")
            terminal.note(f"  cannot run: {reason}" if reason else f"  can run: {found}")
    return 0
