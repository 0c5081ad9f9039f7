"""Every rank's output matches the reference, the ranks agree, and the model is quantized."""

import math
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import building, fidelity, skipping
from ..check import Check
from ..data import SHARED
from ..setups import Setup
from ..verdict import Verdict, distance

IDENTICAL = 1e-6
_UNRELATED = 0.2  # scrambled codes correlate by about 0.02, and one-bit weights by over 0.5


class Expected(NamedTuple):
    outputs: dict[int, Tensor]
    unquantized: dict[int, Tensor]
    fraction: float
    skipped: bool


def expect(setup: Setup) -> Expected:
    quantized, floats = building.reference(setup), building.reference(setup, quantize=False)
    calls = fidelity.watch(quantized.model)
    outputs = {source: quantized.output(source, 0) for source in (*setup.sources, SHARED)}
    unquantized = {source: floats.output(source, 0) for source in (0, SHARED)}
    fraction = fidelity.quantized_fraction(quantized, floats, calls)
    skipped = not fraction and skipping.skips_every_layer(setup)
    return Expected(outputs, unquantized, fraction, skipped)


def _against_float(setup: Setup, expected: Expected, shared: Tensor, verdict: Verdict) -> None:
    # Rank 0's input is like its calibration data. The shared one has outliers that no rank saw.
    output, floats = expected.outputs[0], expected.unquantized[0]
    if not setup.recipe.optimizer_state:
        verdict.metrics["quantized_fraction"] = round(expected.fraction, 3)
    if expected.skipped:
        verdict.unsupported(skipping.REASON)
        return
    if not math.isfinite(error := distance(output, floats)):
        return
    verdict.metrics["quantization_error"] = float(f"{error:.3g}")
    if error > 0.3 and (related := fidelity.correlation(output, floats)) < _UNRELATED:
        detail = f"they correlate by {related:.2f}, and are {error:.2g} apart (relative L2)"
        verdict.wrong("the output is unrelated to the float model's", detail, "reference")
    cost, gap = (
        distance(t, expected.unquantized[SHARED]) for t in (expected.outputs[SHARED], shared)
    )
    if setup.recipe.quantizes and math.isfinite(cost) and gap <= max(IDENTICAL, cost / 10):
        detail = f"its output is {gap:.2g} from the float model's; the reference's is {cost:.2g}"
        verdict.wrong(
            "the model is not quantized", detail, "reference" if cost <= IDENTICAL else None
        )


def verify(setup: Setup, expected: Expected, verdict: Verdict) -> None:
    subject = building.sharded(setup)
    with setup.under_test():
        own, shared = subject.output(setup.source, 0), subject.output(SHARED, 0)
        # Inside, since a collective that the subject left unmatched would fail this one.
        everyone = [(setup.stage, shared)] * dist.get_world_size()
        dist.all_gather_object(everyone, (setup.stage, shared))

    _against_float(setup, expected, shared, verdict)
    allowed = setup.output_tolerance
    peers = {rank: output for rank, (stage, output) in enumerate(everyone) if stage == setup.stage}
    first = min(peers)
    for rank, theirs in peers.items():
        if allowed < (gap := distance(theirs, peers[first])) < math.inf:
            detail = (
                f"rank {rank}'s output is {gap:.2g} from rank {first}'s (tolerance {allowed:.2g})"
            )
            verdict.wrong("the ranks disagree on a shared input", detail)
    cause = "the output differs from the reference"
    verdict.compare(cause, "the output", own, expected.outputs[setup.source], allowed)
    verdict.compare(cause, "the shared input's output", shared, expected.outputs[SHARED], allowed)


CHECK = Check(expect, verify)
