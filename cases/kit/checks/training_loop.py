"""Seven steps match the reference's, with accumulation, clipping and passes in eval mode."""

from typing import NamedTuple

from torch import Tensor

from .. import building, training, weights
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..training import Step, StepPlan
from ..verdict import Verdict


def _plans(setup: Setup) -> list[StepPlan]:
    """Six steps have each pairing of no-sync and eval mode, and one more shows what they left."""
    kind = "AdamW" if setup.recipe.optimizer_state else "SGD"
    return [
        StepPlan(kind, micro_batches=2, sync=step % 2 == 0, clip=True, after_eval=step % 3 == 2)
        for step in range(7)
    ]


class Expected(NamedTuple):
    steps: list[Step]
    outputs: dict[int, Tensor]


def _last_eval(setup: Setup, subject: Subject, steps: list[Step]) -> dict[int, Tensor]:
    """The reference's first pass in eval mode, so nothing that an earlier one cached is in it."""
    weights.write(subject, {name: setup.rounded(w) for name, w in steps[-1].end.items()})
    setup.adapter.after_step(subject.model, setup.recipe)
    return {source: subject.evaluate(source, "last") for source in subject.sources}


def expect(setup: Setup) -> Expected:
    reference = building.reference(setup)
    steps = training.lead(setup, reference, _plans(setup))
    return Expected(steps, _last_eval(setup, reference, steps))


def verify(setup: Setup, expected: Expected, verdict: Verdict) -> None:
    subject = building.sharded(setup)
    training.follow(setup, subject, _plans(setup), expected.steps, verdict)
    with setup.under_test():
        output = _last_eval(setup, subject, expected.steps)[setup.source]
    allowed = max([setup.output_tolerance, *expected.steps[-1].noise.values()])
    cause = "the output in eval mode differs after training"
    verdict.compare(cause, "it", output, expected.outputs[setup.source], allowed)


CHECK = Check(
    expect,
    verify,
    explained_by=("forward", "backward", "optimizer", "inference"),
    bytes_per_parameter=(24, 128),
    gradients=True,
)
