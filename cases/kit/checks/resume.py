"""A run that is saved and loaded into a used model goes on as the run that never stopped."""

from typing import Any, NamedTuple

from torch import Tensor

from .. import building, tensors, weights
from ..check import Check
from ..data import SHARED, derive_seed, seed_torch
from ..setups import Setup
from ..subjects import Subject
from ..verdict import NEGLIGIBLE, Verdict

BEFORE, AFTER = (0, 1), (2, 3)
_RATE = 3e-3
NOT_LOADED = "the saved adapters are not loaded"


def new_optimizer(setup: Setup, subject: Subject) -> Any:
    trainable = [p for p in subject.model.parameters() if p.requires_grad]
    return subject.driver.optimizer(setup.optimizer("AdamW"), trainable, lr=_RATE)


def step(setup: Setup, subject: Subject, optimizer: Any, index: object) -> None:
    # Seeded, so that a recipe that rounds at random does so alike in both runs.
    seed_torch(derive_seed(setup.seed, "step", index))
    subject.backward(index)
    optimizer.step()
    setup.adapter.after_step(subject.model, setup.recipe)
    optimizer.zero_grad()


class Sequel(NamedTuple):
    start: dict[str, Tensor]
    end: dict[str, Tensor]
    output: Tensor


def _go_on(setup: Setup, subject: Subject, optimizer: Any) -> Sequel:
    start = weights.read(subject)
    for index in AFTER:
        step(setup, subject, optimizer, index)
    return Sequel(start, weights.read(subject), subject.output(SHARED, 0))


def expect(setup: Setup) -> None:
    """Nothing to compare with, but a recipe that cannot step without FSDP must be reported so."""
    subject = building.reference(setup)
    step(setup, subject, new_optimizer(setup, subject), 0)


def stop_and_resume(setup: Setup, verdict: Verdict, adapters_only: bool, cause: str) -> None:
    folder = setup.process.folder / ("adapters" if adapters_only else "run")
    subject = building.sharded(setup)
    with setup.under_test():
        optimizer = new_optimizer(setup, subject)
        only = weights.structure(subject)[0] if adapters_only else None
        for index in BEFORE:
            step(setup, subject, optimizer, index)
        subject.driver.save_run(subject.model, optimizer, folder, only)
        wanted = _go_on(setup, subject, optimizer)
    del optimizer, subject

    subject = building.sharded(setup, other_weights=not adapters_only, other_seed=True)
    with setup.under_test():
        optimizer = new_optimizer(setup, subject)
        subject.output(setup.source, "used")
        subject.evaluate(setup.source, "used")
        step(setup, subject, optimizer, "used")
        subject.driver.load_run(subject.model, optimizer, folder, only)
        got = _go_on(setup, subject, optimizer)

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
