"""The model is saved as its stack documents, and loads with no FSDP to the same outputs."""

from dataclasses import replace

import torch.distributed as dist

from .. import building
from ..check import Check
from ..data import SHARED
from ..setups import Process, Setup
from ..verdict import Verdict
from .checkpoint import expect


def verify(setup: Setup, expected: None, verdict: Verdict) -> None:
    save, load = setup.sharding.export, setup.sharding.load_export
    folder = setup.process.folder / "export"
    assert save and load
    if setup.recipe.quantizes and setup.config() is None:
        verdict.untested("the adapter has no quantization_config for transformers to load it by")
        return
    if setup.recipe.fused_experts and not setup.is_float32:
        verdict.untested("4-bit experts are saved merged, which rounds otherwise in 16 bits")
        return
    # Built as a reference is, so that it imitates any mixed precision. Its errors are this check's.
    unsharded = replace(
        setup.for_reference(gradients=False),
        process=Process(device=setup.process.device),
        load=lambda model, quantize, seed: load(setup, type(model), folder),
    )
    subject = building.sharded(setup)
    with setup.under_test():
        save(setup, subject, folder)
        dist.barrier()
        saved = subject.output(SHARED, 0)
        loaded = building.reference(unsharded).output(SHARED, 0)
    cause = "the exported model gives other outputs"
    verdict.compare(cause, "the output", loaded, saved, setup.output_tolerance)


CHECK = Check(expect, verify, explained_by=("forward",))
