"""Each rank holds about its share of the bytes, and fewer than float where the recipe says so."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .. import building, skipping, storage
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..verdict import Verdict
from . import resume

COPIES = 1.5  # of a weight on all the ranks, for each that the float model has
SLACK = 1.25  # for scales that every rank keeps whole
TABLES = 1280  # bytes for each layer that do not grow with it, such as a code book
SAVING = 0.05  # the least saving that counts, as a share of the bytes that can be quantized
_MOSTLY = 0.9


class Footprint(NamedTuple):
    held: int
    gathered: int
    parameters: dict[str, int]
    layers: int
    linear: float
    """The share of the parameters' elements that are weights of Linear layers."""


class Expected(NamedTuple):
    quantized: Footprint
    floats: Footprint
    skipped: bool


def _measure(setup: Setup, build: Callable[..., Subject], quantize: bool) -> Footprint:
    before = storage.alive()
    subject = build(setup, quantize=quantize)
    with setup.under_test():
        parameters = {name: storage.own_bytes(p) for name, p in subject.parameters().items()}
        if setup.recipe.optimizer_state:
            optimizer = resume.new_optimizer(replace(setup, torch_optimizers=not quantize), subject)
            resume.step(setup, subject, optimizer, 0)
        storage.release_gathered(subject.model)  # or a calibrated model would seem to gather less
        # After a forward, so that whatever the first one caches is counted.
        with torch.no_grad(), storage.GatherCounter() as counter:
            subject.output(subject.sources[0], 0)
        held = storage.held_bytes(subject.model, before)
    layers = [module for module in subject.model.modules() if isinstance(module, nn.Linear)]
    linear = 0.0
    if subject.is_reference and not quantize:
        elements = sum(parameter.numel() for parameter in subject.model.parameters())
        linear = sum(w.numel() for w in {layer.weight for layer in layers}) / elements
    return Footprint(held, counter.bytes, parameters, len(layers), linear)


def expect(setup: Setup) -> Expected:
    quantized, floats = (_measure(setup, building.reference, q) for q in (True, False))
    skipped = quantized.held >= floats.held and skipping.skips_every_layer(setup)
    return Expected(quantized, floats, skipped)


def verify(setup: Setup, expected: Expected, verdict: Verdict) -> None:
    whole, whole_float, skipped = expected
    if skipped:
        verdict.unsupported(skipping.REASON)
        return
    assert setup.mesh  # made now, so that it is not counted
    ours, floats = (_measure(setup, building.sharded, quantize) for quantize in (True, False))
    with setup.under_test():
        ranks = [(ours, floats)] * dist.get_world_size()
        dist.all_gather_object(ranks, (ours, floats))
    verdict.metrics |= {
        "bytes_per_rank": max(footprint.held for footprint, _ in ranks),
        "float_bytes_per_rank": max(footprint.held for _, footprint in ranks),
        "bytes_gathered": ours.gathered,
        "float_bytes_gathered": floats.gathered,
    }
    # Recipes act on Linear layers. The experts of a mixture are often bare parameters.
    recipe = setup.recipe
    everywhere = recipe.optimizer_state or recipe.fused_experts or recipe.published
    reach = 1.0 if everywhere else whole_float.linear
    if reach < _MOSTLY:
        verdict.metrics["quantizable_fraction"] = round(reach, 3)

    # The float model, sharded the same way, shows what padding and replicas should cost.
    for name, size in whole.parameters.items():
        if size > TABLES and name in whole_float.parameters and name in floats.parameters:
            copies = sum(q.parameters.get(name, 0) for q, _ in ranks) / size
            fair = sum(f.parameters[name] for _, f in ranks) / whole_float.parameters[name]
            if copies > COPIES * fair:
                detail = f"the ranks hold {copies:.2g} copies of {name}, against {fair:.2g}"
                verdict.wrong("a weight is not sharded", f"{detail} in float")
    tables = TABLES * floats.layers
    share = round(whole.held * floats.held / whole_float.held)
    least = SAVING * reach * floats.held
    saving = floats.held - least if setup.recipe.saves_memory else math.inf
    for cause, limit, against in (
        ("quantizing saves no memory", saving, f"{floats.held:,} in float"),
        ("a rank holds more than its share", SLACK * share, f"its share is {share:,}"),
    ):
        detail = f"this rank holds {ours.held:,} bytes, and {against}"
        if ours.held - tables > limit:
            verdict.wrong(cause, detail)
        elif ours.held > limit and tables > least:
            verdict.untested(f"the model is too small to tell weights from tables: {detail}")


CHECK = Check(expect, verify, explained_by=("forward",))
