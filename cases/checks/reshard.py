"""The checkpoint also loads at a smaller and at a larger world size.

It takes a launch to save and one for each load; see `catalog`.
"""

import torch

from ..trial import Trial
from ..verdict import Verdict
from .checkpoint import compare, expect, restore, save

__all__ = ["expect", "verify"]


def verify(trial: Trial, expected: None, verdict: Verdict) -> None:
    folder = trial.job.scratch / "reshard"
    if trial.job.step == 0:
        saved = save(trial, folder)
        if trial.rank == 0:
            torch.save(saved, folder / "output.pt")
    else:
        restored = restore(trial, folder)
        cause = "the checkpoint does not load at another world size"
        compare(trial, verdict, cause, restored, torch.load(folder / "output.pt"))
