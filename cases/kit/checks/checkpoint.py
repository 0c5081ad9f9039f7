"""A distributed checkpoint restores the model into one built from other weights.

With the same weights, scales that the checkpoint lost would be right by accident.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import building
from ..check import Check
from ..data import SHARED
from ..setups import Setup
from ..verdict import Verdict

OUTPUT, STRUCTURE = "output.pt", "structure.pt"


def save(setup: Setup) -> Tensor:
    """Save a sharded model, and beside it its output for the shared input, which is returned."""

    def noting_its_structure(model: nn.Module, calibrate: Any) -> nn.Module:
        model = setup.quantize(model, calibrate, sharded=setup.sharding.order == "after")
        structure = setup.adapter.structure(model, setup.recipe)
        if structure is not None and setup.process.rank == 0:
            torch.save(structure, setup.process.folder / STRUCTURE)
        return model

    setup.process.folder.mkdir(parents=True, exist_ok=True)
    subject = building.sharded(setup, using=noting_its_structure)
    with setup.under_test():
        subject.driver.save_model(subject.model, setup.process.folder / "checkpoint")
        output = subject.output(SHARED, 0)
    if setup.process.rank == 0:
        torch.save(output, setup.process.folder / OUTPUT)
    return output


def restore(setup: Setup) -> Tensor:
    """Load it into another model, and return that one's output."""

    def from_its_structure(model: nn.Module, calibrate: Any) -> nn.Module:
        structure = torch.load(setup.process.folder / STRUCTURE, weights_only=False)
        return setup.adapter.restore(model, setup.recipe, structure)

    using = from_its_structure if (setup.process.folder / STRUCTURE).exists() else None
    subject = building.sharded(setup, other_weights=True, using=using)
    with setup.under_test():
        subject.driver.load_model(subject.model, setup.process.folder / "checkpoint")
        return subject.output(SHARED, 0)


def expect(setup: Setup) -> None:
    """Nothing to compare with, but a recipe that fails without FSDP must be reported so."""
    building.reference(setup).output(SHARED, 0)


def verify(setup: Setup, expected: None, verdict: Verdict) -> None:
    saved = save(setup)
    compare(setup, verdict, "the checkpoint does not restore the model", restore(setup), saved)


def compare(setup: Setup, verdict: Verdict, cause: str, restored: Tensor, saved: Tensor) -> None:
    if not saved.isfinite().all():
        verdict.wrong(cause, "the saved model's output already holds NaN or Inf")
    what = f"the output after loading on {dist.get_world_size()} ranks"
    verdict.compare(cause, what, restored, saved, setup.output_tolerance)


CHECK = Check(expect, verify, explained_by=("forward", "state_dict"))
