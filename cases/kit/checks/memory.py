"""Each rank holds about its share of the bytes, and fewer than float where the recipe says so."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .. import building, storage
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..verdict import Verdict

_SLACK = 1.25  # for scales that every rank keeps whole
_TABLES = 1280  # bytes for each layer that do not grow with it, such as a code book
_SAVING = 0.95


class Footprint(NamedTuple):
    held: int
    gathered: int
    parameters: dict[str, int]


def _measure(subject: Subject) -> Footprint:
    parameters = {name: storage.own_bytes(p) for name, p in subject.parameters().items()}
    storage.release_gathered(subject.model)  # or one that was calibrated would seem to gather less
    # After a forward, so that whatever the first one caches is counted.
    with torch.no_grad(), storage.GatherCounter() as counter:
        subject.output(subject.sources[0], 0)
    return Footprint(storage.held_bytes(subject.model), counter.bytes, parameters)


def expect(setup: Setup) -> tuple[Footprint, Footprint]:
    return _measure(building.reference(setup)), _measure(building.reference(setup, quantize=False))


def verify(setup: Setup, expected: tuple[Footprint, Footprint], verdict: Verdict) -> None:
    whole, whole_float = expected
    subject, baseline = building.sharded(setup), building.sharded(setup, quantize=False)
    layers = sum(isinstance(module, nn.Linear) for module in baseline.model.modules())
    with setup.under_test():
        ours, floats = _measure(subject), _measure(baseline)
        ranks = [(ours, floats)] * dist.get_world_size()
        dist.all_gather_object(ranks, (ours, floats))
    verdict.metrics |= {
        "bytes_per_rank": max(footprint.held for footprint, _ in ranks),
        "float_bytes_per_rank": max(footprint.held for _, footprint in ranks),
        "bytes_gathered": ours.gathered,
        "float_bytes_gathered": floats.gathered,
    }

    # The float model, sharded the same way, shows what padding and replicas should cost.
    for name, size in whole.parameters.items():
        if size > _TABLES and name in whole_float.parameters and name in floats.parameters:
            copies = sum(q.parameters.get(name, 0) for q, _ in ranks) / size
            fair = sum(f.parameters[name] for _, f in ranks) / whole_float.parameters[name]
            if copies > 1.5 * fair:
                detail = (
                    f"the ranks hold {copies:.2g} copies of {name}, against {fair:.2g} in float"
                )
                verdict.wrong("a weight is not sharded", detail)
    held = ours.held - _TABLES * layers
    share = round(whole.held * floats.held / whole_float.held)
    if setup.library.saves_memory and held > _SAVING * floats.held:
        detail = f"this rank holds {ours.held:,} bytes, and {floats.held:,} in float"
        verdict.wrong("quantizing saves no memory", detail)
    if held > _SLACK * share:
        detail = f"this rank holds {ours.held:,} bytes, and its share is {share:,}"
        verdict.wrong("a rank holds more than its share", detail)


CHECK = Check(expect, verify, explained_by=("forward",))
