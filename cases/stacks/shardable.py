"""The scenario `shardable`: the library's own model, carried through FSDP by this package."""

from dataclasses import replace
from functools import partial, wraps
from pathlib import Path

import torch
from torch import nn

from qfsdp_matrix import Unsupported, shardable

from ..kit.scenarios import Scenario
from ..kit.setups import Setup, Step
from ..kit.subjects import Subject


def _save_with_shardable(setup: Setup, subject: Subject, folder: Path) -> None:
    # transformers has no format for 4-bit experts.
    shardable.save_pretrained(subject.model, folder, merge=setup.recipe.fused_experts)


def with_shardable(setup: Setup) -> Setup:
    for_fsdp1 = setup.sharding.fsdp == "fsdp1"
    call: Step = partial(shardable.prepare_, for_fsdp1=True) if for_fsdp1 else shardable.prepare_
    if for_fsdp1 and setup.param_dtype:
        # FSDP1's policy casts every float parameter, so the bytes must have its dtype already.
        call = partial(call, storage_dtype=setup.param_dtype)

    @wraps(call)  # which is what a snippet prints
    def prepare(model: nn.Module) -> None:
        before = dict(model.named_parameters())
        call(model)
        untouched = all(before.get(name) is p for name, p in model.named_parameters())
        # The float control goes on, since it is there to show the platform's faults.
        if untouched and setup.recipe.quantizes:
            raise Unsupported("shardable.prepare_ has nothing to do here, so it would repeat base")

    def adjust_reference(model: nn.Module) -> None:
        shardable.disable_repacking_(model)
        setup.adjust_reference(model)

    # Weights are repacked only on such a CPU. On others, `base`'s references serve here too.
    may_repack = torch.cpu.get_capabilities().get("avx512_bf16")
    adjusted = replace(setup, adjust_reference=adjust_reference) if may_repack else setup
    return adjusted.with_sharding(
        after_quantizing=(prepare,),
        full_state_dict=lambda subject: shardable.full_state_dict(subject.model),
        full_state_on_rank0_only=True,
        wrap_policy=shardable.wrap_policy,
        save_base=_save_with_shardable,
    )


SCENARIO = Scenario(with_shardable, only_order="before", only_frozen=True)
