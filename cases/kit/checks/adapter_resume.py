"""As `resume`, saving only the adapters and the optimizer, and quantizing the same base again."""

from ..check import Check
from ..setups import Setup
from ..verdict import Verdict
from .resume import expect, stop_and_resume


def verify(setup: Setup, expected: None, verdict: Verdict) -> None:
    stop_and_resume(setup, verdict, True, "the run resumed from its adapters goes another way")


CHECK = Check(
    expect,
    verify,
    explained_by=("forward", "optimizer", "inference", "training_loop"),
    applies=lambda recipe: not recipe.trainable,
    loads=2,
)
