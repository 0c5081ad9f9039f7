"""A run that is saved and loaded into a used model goes on as the run that never stopped."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import building, tensors, weights
from ..check import Check
from ..data import SHARED, derive_seed
from ..setups import Setup
from ..subjects import Subject
from ..verdict import NEGLIGIBLE, Verdict

BEFORE, AFTER = (0, 1), (2, 3)
_RATE = 3e-3
NOT_LOADED = "the saved adapters are not loaded"


class Run:
    def __init__(self, setup: Setup, subject: Subject) -> None:
        self.setup, self.subject = setup, subject
        trainable = [p for p in subject.model.parameters() if p.requires_grad]
        self.optimizer = subject.driver.optimizer(
            setup.library.optimizer("AdamW"), trainable, lr=_RATE
        )

    def step(self, index: object) -> None:
        # Seeded, so that a recipe that rounds at random does so alike in both runs.
        torch.manual_seed(derive_seed(self.setup.seed, "step", index))
        self.subject.backward(index)
        self.optimizer.step()
        self.setup.library.after_step(self.subject.model)
        self.optimizer.zero_grad()


class Sequel(NamedTuple):
    start: dict[str, Tensor]
    end: dict[str, Tensor]
    output: Tensor


def _go_on(run: Run) -> Sequel:
    start = weights.read(run.subject)
    for index in AFTER:
        run.step(index)
    return Sequel(start, weights.read(run.subject), run.subject.output(SHARED, 0))


def expect(setup: Setup) -> None:
    """Nothing to compare with, but a recipe that cannot step without FSDP must be reported so."""
    Run(setup, building.reference(setup)).step(0)


def stop_and_resume(setup: Setup, verdict: Verdict, adapters_only: bool, cause: str) -> None:
    folder = setup.folder / ("adapters" if adapters_only else "run")
    subject = building.sharded(setup)
    with setup.under_test():
        first = Run(setup, subject)
        only = weights.structure(subject)[0] if adapters_only else None
        for index in BEFORE:
            first.step(index)
        subject.driver.save_run(subject.model, first.optimizer, folder, only)
        wanted = _go_on(first)
    del first, subject

    subject = building.sharded(setup, other_weights=not adapters_only, other_seed=True)
    with setup.under_test():
        second = Run(setup, subject)
        subject.output(setup.source, "used")
        subject.evaluate(setup.source, "used")
        second.step("used")
        subject.driver.load_run(subject.model, second.optimizer, folder, only)
        got = _go_on(second)

    for name, saved in wanted.start.items() if adapters_only else ():
        verdict.compare(NOT_LOADED, name, got.start[name], saved, setup.output_tolerance)
    updates = {n: w.float() - wanted.start[n].float() for n, w in wanted.end.items()}
    floor = NEGLIGIBLE * tensors.rms(updates.values())
    if floor == 0:
        verdict.wrong("nothing learns", "no weight moves in the run that never stopped")
    for name, update in updates.items():
        what = f"the change of {name} in the next {len(AFTER)} steps"
        actual = got.end[name].float() - wanted.start[name].float()
        verdict.compare(cause, what, actual, update, setup.gradient_tolerance, floor)
    what = "the output after those steps"
    verdict.compare(cause, what, got.output, wanted.output, setup.output_tolerance)


def verify(setup: Setup, expected: None, verdict: Verdict) -> None:
    stop_and_resume(setup, verdict, False, "the resumed run goes another way")


CHECK = Check(
    expect,
    verify,
    explained_by=("forward", "state_dict", "checkpoint", "optimizer", "inference", "training_loop"),
    bytes_per_parameter=(24, 80),
)
