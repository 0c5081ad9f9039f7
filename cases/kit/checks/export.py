"""The model is saved as its stack documents, and loads with no FSDP to the same outputs.

A library's own export is for other runtimes, so its files are compared with the unsharded model's.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from .. import building
from ..check import Check
from ..data import SHARED
from ..setups import Process, Setup
from ..verdict import Verdict
from . import checkpoint, state_dict


def _saved_in(folder: Path) -> state_dict.Contents:
    from safetensors.torch import load  # it comes with transformers, which an export needs

    files = (load(file.read_bytes()) for file in folder.rglob("*.safetensors"))
    return state_dict.contents({key: value for file in files for key, value in file.items()})


def expect(setup: Setup) -> state_dict.Contents | None:
    if not (export := setup.adapter.exporter(setup.recipe)):
        checkpoint.expect(setup)
        return None
    with tempfile.TemporaryDirectory() as folder:
        export(building.reference(setup).model, Path(folder))
        return _saved_in(Path(folder))


def verify(setup: Setup, expected: state_dict.Contents | None, verdict: Verdict) -> None:
    folder = setup.process.folder / "export"
    if not (export := setup.adapter.exporter(setup.recipe)):
        _through_the_stack(setup, folder, verdict)
        return
    subject = building.sharded(setup)
    with setup.under_test():
        export(subject.model, folder)
        dist.barrier()
    if expected:
        state_dict.compare(verdict, "the export", _saved_in(folder), expected)
    else:
        verdict.untested("without FSDP, the library's export wrote no safetensors to compare with")


def _through_the_stack(setup: Setup, folder: Path, verdict: Verdict) -> None:
    if not setup.can_be_saved:
        verdict.untested("the adapter has no quantization_config for transformers to load it by")
        return
    if setup.recipe.fused_experts and not setup.is_float32:
        verdict.untested("4-bit experts are saved merged, which rounds otherwise in 16 bits")
        return
    subject = building.sharded(setup)
    # Built as a reference is, so that it imitates any mixed precision. Its errors are this check's.
    unsharded = replace(
        setup.for_reference(gradients=False),
        process=Process(device=setup.process.device),
        load=lambda model, quantize, seed: subject.driver.load_export(setup, type(model), folder),
    )
    with setup.under_test():
        subject.driver.export(setup, subject.model, folder)
        dist.barrier()
        saved = subject.output(SHARED, 0)
        loaded = building.reference(unsharded).output(SHARED, 0)
    cause = "the exported model gives other outputs"
    verdict.compare(cause, "the output", loaded, saved, setup.output_tolerance)


CHECK = Check(expect, verify, explained_by=("forward",))
