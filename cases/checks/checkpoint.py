"""A distributed checkpoint restores the model into one built from other weights.

With the same weights, scales that the checkpoint lost would be right by accident.
"""

from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from ..data import SHARED
from ..trial import Trial
from ..verdict import Verdict


def save(trial: Trial, folder: Path) -> Tensor:
    """Save a sharded model, and return its output for the shared input."""
    subject = trial.sharded()
    with trial.stages.under_test():
        writer = dcp.FileSystemWriter(folder, sync_files=False)
        dcp.save(get_model_state_dict(subject.model), storage_writer=writer)
        return subject.output(SHARED, 0)


def restore(trial: Trial, folder: Path) -> Tensor:
    """Load it into another model, and return that one's output."""
    subject = trial.sharded(other_weights=True)
    with trial.stages.under_test():
        state = get_model_state_dict(subject.model)
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(subject.model, state)
        return subject.output(SHARED, 0)


def expect(trial: Trial) -> None:
    """Nothing to compare with, but a recipe that fails without FSDP must be reported so."""
    trial.reference().output(SHARED, 0)


def verify(trial: Trial, expected: None, verdict: Verdict) -> None:
    folder = trial.job.scratch / "checkpoint"
    saved = save(trial, folder)
    compare(
        trial, verdict, "the checkpoint does not restore the model", restore(trial, folder), saved
    )


def compare(trial: Trial, verdict: Verdict, cause: str, restored: Tensor, saved: Tensor) -> None:
    if not saved.isfinite().all():
        verdict.wrong(cause, "the saved model's output already holds NaN or Inf")
    what = f"the output after loading on {trial.job.ranks} ranks"
    verdict.compare(cause, what, restored, saved, trial.output_tolerance)
