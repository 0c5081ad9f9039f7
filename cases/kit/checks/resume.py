"""A run that is saved and loaded into a used model goes on as the run that never stopped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import state_dict as states

from .. import building, tensors, weights
from ..check import Check
from ..data import SHARED, derive_seed
from ..setups import Setup
from ..subjects import Subject
from ..verdict import NEGLIGIBLE, Verdict

BEFORE, AFTER = (0, 1), (2, 3)
_RATE = 3e-3


class Run:
    def __init__(self, setup: Setup, subject: Subject) -> None:
        self.setup, self.subject = setup, subject
        trainable = [p for p in subject.model.parameters() if p.requires_grad]
        self.optimizer = setup.library.optimizer("AdamW")(trainable, lr=_RATE)

    def step(self, index: object) -> None:
        # Seeded, so that a recipe that rounds at random does so alike in both runs.
        torch.manual_seed(derive_seed(self.setup.seed, "step", index))
        self.subject.backward(index)
        self.optimizer.step()
        self.setup.library.after_step(self.subject.model)
        self.optimizer.zero_grad()

    def state(self, keep: Callable[[str], bool]) -> dict[str, Any]:
        model, optimizer = states.get_state_dict(self.subject.model, self.optimizer)
        return {"model": {k: v for k, v in model.items() if keep(k)}, "optimizer": optimizer}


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
        first, trainable = Run(setup, subject), weights.structure(subject)[0]
        keep = trainable.__contains__ if adapters_only else lambda key: True
        for index in BEFORE:
            first.step(index)
        dcp.save(first.state(keep), storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
        wanted = _go_on(first)
    del first, subject

    subject = building.sharded(setup, other_weights=not adapters_only, other_seed=True)
    with setup.under_test():
        second = Run(setup, subject)
        subject.output(setup.source, "used")
        subject.evaluate(setup.source, "used")
        second.step("used")
        state = second.state(keep)
        # By default, a rank with an empty FSDP1 shard drops its key, takes the checkpoint for one
        # of torch 2.3, and then misses `param_groups`. That would hide every library's result.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        dcp.load(state, checkpoint_id=folder, planner=planner)
        states.set_state_dict(
            subject.model,
            second.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=states.StateDictOptions(strict=not adapters_only),
        )
        got = _go_on(second)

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
    explained_by=("forward", "state_dict", "checkpoint", "optimizer", "training_loop"),
    bytes_per_parameter=(24, 80),
)
