"""A distributed checkpoint restores the model into one built from other weights.

With the same weights, scales that the checkpoint lost would be right by accident.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from .. import building
from ..check import Check
from ..data import SHARED
from ..setups import Setup
from ..verdict import Verdict

OUTPUT = "output.pt"


def save(setup: Setup) -> Tensor:
    """Save a sharded model, and beside it its output for the shared input, which is returned."""
    subject = building.sharded(setup)
    with setup.under_test():
        writer = dcp.FileSystemWriter(setup.folder / "checkpoint", sync_files=False)
        dcp.save(get_model_state_dict(subject.model), storage_writer=writer)
        output = subject.output(SHARED, 0)
    if setup.rank == 0:
        torch.save(output, setup.folder / OUTPUT)
    return output


def restore(setup: Setup) -> Tensor:
    """Load it into another model, and return that one's output."""
    subject = building.sharded(setup, other_weights=True)
    with setup.under_test():
        state = get_model_state_dict(subject.model)
        dcp.load(state, checkpoint_id=setup.folder / "checkpoint")
        set_model_state_dict(subject.model, state)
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
