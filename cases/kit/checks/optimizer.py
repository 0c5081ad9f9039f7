"""SGD and AdamW move the parameters as they move the reference's; the rest stays intact."""

from typing import NamedTuple

from torch import Tensor

from .. import building, tensors, training, weights
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..training import Step, StepPlan
from ..verdict import Verdict

PLANS = [StepPlan(kind) for kind in ("SGD", "SGD", "AdamW", "AdamW")]


class Expected(NamedTuple):
    steps: list[Step]
    ties: list[list[str]]
    float_ties: list[list[str]]


def _frozen(subject: Subject) -> dict[str, dict[str, Tensor]]:
    return {n: tensors.snapshot(p) for n, p in subject.parameters().items() if not p.requires_grad}


def expect(setup: Setup) -> Expected:
    reference = building.reference(setup)
    steps = training.lead(setup, reference, PLANS)
    # Untying a frozen weight changes no number. Untying a trainable one changes the model.
    trainable = setup.recipe.trainable
    float_ties = weights.structure(building.float_model(setup))[1] if trainable else []
    return Expected(steps, weights.structure(reference)[1], float_ties)


def verify(setup: Setup, expected: Expected, verdict: Verdict) -> None:
    subject, updates = building.sharded(setup), Verdict()
    before: dict[str, dict[str, Tensor]] = {}

    def before_the_first_step() -> None:
        before.update(_frozen(subject))  # by now, the first forward has settled the weights

    training.follow(setup, subject, PLANS, expected.steps, updates, before_the_first_step)
    with setup.under_test():
        after, ties = _frozen(subject), weights.structure(subject)[1]

    for names in (*expected.ties, *expected.float_ties):
        if not any({*names} <= {*group} for group in ties):
            detail = f"{' and '.join(names)} are no longer one parameter"
            if names in expected.ties:
                verdict.wrong("a tie is broken", detail)
            else:
                verdict.wrong("a tie is broken, without FSDP too", detail, "reference")
    for name, leaves in before.items():
        if not tensors.same_leaves(leaves, after.get(name, {})):
            detail = f"{name} has other bits after {len(PLANS)} steps"
            verdict.wrong("a frozen weight changed", detail)
    verdict.add(updates)


CHECK = Check(
    expect,
    verify,
    explained_by=("forward", "backward"),
    # It keeps the reference's weights at every step.
    bytes_per_parameter=(24, 80),
    gradients=True,
)
