"""The same parameters are trainable, and their gradients and the input's match."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import building, fidelity, weights
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..tensors import rms
from ..verdict import NEGLIGIBLE, Verdict


class Gradients(NamedTuple):
    trainable: list[str]
    inputs: dict[int, Tensor | None]
    parameters: dict[str, Tensor]
    misfits: list[str]


def _observe(subject: Subject) -> Gradients:
    inputs = subject.backward(0)
    misfits = weights.misfits(subject)
    gradients = {} if misfits else weights.gradients(subject)
    return Gradients(weights.structure(subject)[0], inputs, gradients, misfits)


def expect(setup: Setup) -> tuple[Gradients, fidelity.Passing]:
    subject = building.reference(setup)
    gradients = _observe(subject)
    return gradients, fidelity.input_gradients(subject, building.reference(setup, quantize=False))


def verify(setup: Setup, both: tuple[Gradients, fidelity.Passing], verdict: Verdict) -> None:
    expected, passing = both
    subject = building.sharded(setup)
    with setup.under_test():
        actual = _observe(subject)

    if actual.misfits:
        detail = f"the gradient of {actual.misfits[0]} is a shard, and the weight is not"
        verdict.wrong("a weight is not sharded", detail)
        return
    for name in sorted({*actual.trainable} ^ {*expected.trainable}):
        state = "trainable" if name in actual.trainable else "not trainable"
        verdict.wrong(
            "other parameters are trainable", f"{name} is {state}, unlike the reference's"
        )
    if not expected.parameters:
        verdict.wrong("nothing learns", "no parameter gets a gradient without FSDP", "reference")
    allowed, floor = setup.gradient_tolerance, NEGLIGIBLE * rms(expected.parameters.values())
    for name in expected.parameters | actual.parameters:
        got, wanted = actual.parameters.get(name), expected.parameters.get(name)
        if got is None:
            verdict.wrong("a gradient is missing", f"{name} has none")
        else:
            wanted = torch.zeros_like(got) if wanted is None else wanted
            what = f"the gradient of {name}"
            verdict.compare(
                "a gradient differs from the reference", what, got, wanted, allowed, floor
            )
    got, wanted = actual.inputs[setup.source], expected.inputs[setup.source]
    if wanted is not None and got is not None:
        verdict.compare("the input's gradient differs", "it", got, wanted, allowed)
    elif wanted is not None:
        verdict.wrong("a gradient is missing", "the input has none")
    if passing.unrelated:
        cause = "a gradient is unrelated to the float layer's"
        verdict.wrong(cause, f"that of the input of {passing.unrelated[0]}", "reference")
    if passing.nothing:
        verdict.unsupported(
            f"{passing.nothing[0] or 'the layer'} passes no gradient to its input, with or without"
            " FSDP, so whatever trains before it gets a wrong one"
        )


CHECK = Check(expect, verify, explained_by=("forward",), gradients=True)
