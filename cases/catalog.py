"""The suite as the core sees it. Planning loads this, so the heavy imports wait for the ranks."""

import importlib
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Announce, Check, Job, ModelSpec, Suite, Trial

from . import own_model
from .ops import DISPATCH, OPS
from .scenarios import SCENARIOS


def _reshard_launches(world_size: int) -> tuple[int, ...]:
    """Save, then load at half and at twice the size, which makes no even shard uneven."""
    half = world_size // 2
    smaller = half - half % 2 if world_size >= 4 else half  # a 2-D mesh needs an even number
    return tuple(ranks for ranks in (world_size, smaller, world_size * 2) if ranks)


CHECKS = {
    "forward": Check(),
    "inference": Check(explained_by=("forward",)),
    "backward": Check(explained_by=("forward",)),
    "optimizer": Check(
        explained_by=("forward", "backward"),
        # It keeps the weights of every step, for the reference and for the sharded model.
        bytes_per_parameter=lambda recipe: 80 if recipe.trainable else 24,
    ),
    "memory": Check(explained_by=("forward",)),
    "state_dict": Check(explained_by=("forward",)),
    "checkpoint": Check(explained_by=("forward", "state_dict")),
    "reshard": Check(_reshard_launches, explained_by=("forward", "state_dict", "checkpoint")),
}


def _op_check(ranks: int) -> Check:
    return Check(lambda _: (ranks,), ranks > 1, applies=lambda recipe: recipe.weight != "float")


def _is_tensor(recipe: Recipe) -> bool:
    return recipe.weight == "tensor"


def _trial(job: Job, rank: int, adapter: Adapter, device: Any, announce: Announce) -> Trial:
    from .op_trial import OpTrial
    from .trial import Trial

    return (OpTrial if job.case.is_op else Trial)(job, rank, adapter, device, announce)


def _preload(scenarios: Collection[str], model: ModelSpec | None) -> None:
    for module in ("op_trial", *(f"checks.{check}" for check in CHECKS)):
        importlib.import_module(f".{module}", __package__)
    if model and model.source.startswith(own_model.HF):
        own_model.skeleton(model)  # imports its architecture
    if scenarios:
        from .rehearsal import rehearse_checks

        with tempfile.TemporaryDirectory() as folder:
            rehearse_checks(Path(folder), any(SCENARIOS[name].compile for name in scenarios))


CATALOG = Suite(
    scenarios=SCENARIOS,
    checks=CHECKS,
    ops={name: _op_check(op.ranks) for name, op in OPS.items()}
    | {DISPATCH: Check(lambda _: (2,), applies=_is_tensor)},
    trial=_trial,
    preload=_preload,
    inspect_model=own_model.inspect,
)
