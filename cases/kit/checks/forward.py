"""Every rank's output matches the reference, the ranks agree, and the model is quantized."""

import math
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import building
from ..check import Check
from ..data import SHARED
from ..setups import Setup
from ..verdict import Verdict, distance

_IDENTICAL = 1e-6


class Expected(NamedTuple):
    outputs: dict[int, Tensor]
    unquantized: Tensor


def expect(setup: Setup) -> Expected:
    reference = building.reference(setup)
    outputs = {source: reference.output(source, 0) for source in (*reference.sources, SHARED)}
    return Expected(outputs, building.reference(setup, quantize=False).output(SHARED, 0))


def verify(setup: Setup, expected: Expected, verdict: Verdict) -> None:
    subject = building.sharded(setup)
    with setup.under_test():
        own, shared = subject.output(setup.source, 0), subject.output(SHARED, 0)
        # Inside, since a collective that the subject left unmatched would fail this one.
        everyone = [shared] * dist.get_world_size()
        dist.all_gather_object(everyone, shared)

    cost = distance(expected.outputs[SHARED], expected.unquantized)
    if math.isfinite(cost):
        verdict.metrics["quantization_error"] = float(f"{cost:.3g}")
        gap = distance(shared, expected.unquantized)
        if setup.library.quantizes and gap <= max(_IDENTICAL, cost / 10):
            verdict.wrong(
                "the model is not quantized",
                f"its output is {gap:.2g} from the float model's; the reference's is {cost:.2g}",
            )
    allowed = setup.output_tolerance
    for rank, theirs in enumerate(everyone):
        if allowed < (gap := distance(theirs, everyone[0])) < math.inf:
            detail = f"rank {rank}'s output is {gap:.2g} from rank 0's (tolerance {allowed:.2g})"
            verdict.wrong("the ranks disagree on a shared input", detail)
    cause = "the output differs from the reference"
    verdict.compare(cause, "the output", own, expected.outputs[setup.source], allowed)
    verdict.compare(cause, "the shared input's output", shared, expected.outputs[SHARED], allowed)


CHECK = Check(expect, verify)
