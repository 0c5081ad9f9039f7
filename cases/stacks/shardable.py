"""The scenario `shardable`: the library's own model, carried through FSDP by this package."""

from dataclasses import replace

from torch import nn

from qfsdp_matrix import shardable

from ..kit.scenarios import Scenario
from ..kit.setups import Setup


def _modify(setup: Setup) -> Setup:
    for_fsdp1 = setup.fsdp == "fsdp1"
    # FSDP1's policy casts every float parameter, so the bytes must have its dtype already.
    storage_dtype = setup.param_dtype if for_fsdp1 else None

    def prepare(model: nn.Module) -> None:
        shardable.prepare_(model, for_fsdp1=for_fsdp1, storage_dtype=storage_dtype)

    def adjust_reference(model: nn.Module) -> None:
        shardable.disable_repacking_(model)
        setup.adjust_reference(model)

    return replace(
        setup,
        after_quantizing=prepare,
        adjust_reference=adjust_reference,
        full_state_dict=lambda subject: shardable.full_state_dict(subject.model),
        full_state_on_rank0_only=True,
        wrap_policy=shardable.wrap_policy,
    )


SCENARIO = Scenario(_modify, only_order="before", only_frozen=True, own_reference=True)
