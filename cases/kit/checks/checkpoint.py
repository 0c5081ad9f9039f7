"""A distributed checkpoint restores the model into one built from other weights.

With the same weights, scales that the checkpoint lost would be right by accident.
"""

from dataclasses import replace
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


def _quantizing(setup: Setup, quantize: Any) -> Setup:
    library = replace(setup.library, quantize=quantize, quantize_sharded=quantize)
    return replace(setup, library=library)


def save(setup: Setup) -> Tensor:
    """Save a sharded model, and beside it its output for the shared input, which is returned."""
    library = setup.library

    def quantize(model: nn.Module, calibrate: Any) -> nn.Module:
        how = library.quantize if setup.order == "before" else library.quantize_sharded
        model = how(model, calibrate)
        if (structure := library.structure(model)) is not None and setup.rank == 0:
            torch.save(structure, setup.folder / STRUCTURE)
        return model

    setup.folder.mkdir(parents=True, exist_ok=True)
    subject = building.sharded(_quantizing(setup, quantize))
    with setup.under_test():
        subject.driver.save_model(subject.model, setup.folder / "checkpoint")
        output = subject.output(SHARED, 0)
    if setup.rank == 0:
        torch.save(output, setup.folder / OUTPUT)
    return output


def restore(setup: Setup) -> Tensor:
    """Load it into another model, and return that one's output."""
    file, library = setup.folder / STRUCTURE, setup.library
    saved = [torch.load(file, weights_only=False) if setup.rank == 0 and file.exists() else None]
    with setup.under_test():
        dist.broadcast_object_list(saved)
    if saved[0] is not None:
        setup = _quantizing(setup, lambda model, calibrate: library.restore(model, saved[0]))
    subject = building.sharded(setup, other_weights=True)
    with setup.under_test():
        subject.driver.load_model(subject.model, setup.folder / "checkpoint")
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
