"""In eval mode without grad, three calls in a row all match."""

import torch
from torch import Tensor

from ..subjects import Subject
from ..trial import Trial
from ..verdict import Verdict

Outputs = dict[int, list[Tensor]]


@torch.no_grad()
def _calls(subject: Subject) -> Outputs:
    subject.model.eval()
    return {source: [subject.output(source, i) for i in range(3)] for source in subject.sources}


def expect(trial: Trial) -> Outputs:
    return _calls(trial.reference())


def verify(trial: Trial, expected: Outputs, verdict: Verdict) -> None:
    subject = trial.sharded()
    with trial.stages.under_test():
        outputs = _calls(subject)[trial.source]
    for call, (actual, wanted) in enumerate(zip(outputs, expected[trial.source], strict=True), 1):
        cause = "the output in eval mode " + (
            "differs" if call == 1 else "goes wrong after one call"
        )
        verdict.compare(cause, f"the output of call {call}", actual, wanted, trial.output_tolerance)
