"""In eval mode without grad, three calls in a row all match."""

import torch
from torch import Tensor

from .. import building
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..verdict import Verdict

Outputs = dict[int, list[Tensor]]


@torch.no_grad()
def _calls(subject: Subject) -> Outputs:
    subject.model.eval()
    return {source: [subject.output(source, i) for i in range(3)] for source in subject.sources}


def expect(setup: Setup) -> Outputs:
    return _calls(building.reference(setup))


def verify(setup: Setup, expected: Outputs, verdict: Verdict) -> None:
    subject = building.sharded(setup)
    with setup.under_test():
        outputs = _calls(subject)[setup.source]
    for call, (actual, wanted) in enumerate(zip(outputs, expected[setup.source], strict=True), 1):
        how = "differs" if call == 1 else "goes wrong after one call"
        cause = f"the output in eval mode {how}"
        verdict.compare(cause, f"the output of call {call}", actual, wanted, setup.output_tolerance)


CHECK = Check(expect, verify, explained_by=("forward",))
