"""The scenario `shardable`: the same job under `shardable.enable()`, which is what `fix` calls."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from qfsdp_matrix import Unsupported, shardable
from qfsdp_matrix.shardable.core.layer import unprepared

from ..kit.models import block_names
from ..kit.scenarios import Scenario
from ..kit.setups import Load, Setup


def _require_a_layer_to_prepare(model: nn.Module) -> None:
    if not unprepared(model):
        raise Unsupported("fix has nothing to do here, so it would repeat base")


def _divided_by_dtype(model: nn.Module) -> Any:
    """`enable` does this for a quantized model. A float one of several dtypes needs it too."""
    return shardable.wrap_policy(model, map(model.get_submodule, block_names(model)))


def _load_under_fix(load: Load, *arguments: Any) -> nn.Module:
    """It steps into `from_pretrained` for these, so the reference has packed weights too."""
    with shardable.enable():
        return load(*arguments)


def with_shardable(setup: Setup) -> Setup:
    def adjust_reference(model: nn.Module) -> None:
        shardable.disable_repacking_(model)
        setup.adjust_reference(model)

    # Weights are repacked only on such a CPU. On others, `base`'s references serve here too.
    may_repack = torch.cpu.get_capabilities().get("avx512_bf16")
    fixed = replace(setup, adjust_reference=adjust_reference) if may_repack else setup
    if setup.recipe.published and setup.load:
        fixed = replace(fixed, load=partial(_load_under_fix, setup.load))
    # The float control goes on, since it is there to show the platform's faults.
    required = (_require_a_layer_to_prepare,) if setup.recipe.quantizes else ()
    fixed = fixed.with_sharding(after_quantizing=(*required, shardable.enable), under_fix=True)
    if setup.sharding.fsdp == "fsdp1":
        fixed = fixed.with_sharding(float_options={"auto_wrap_policy": _divided_by_dtype})
    return fixed


SCENARIO = Scenario(with_shardable, only_order="before", only_frozen=True)
