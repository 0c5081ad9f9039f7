"""The scenarios. Each is one change to a set-up, and several can be applied together.

What a scenario does to a model is a `Step`, which cells run and scripts print.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed import fsdp

from . import models
from .cuda_copies import copy_as_cuda_does
from .setups import Setup, Step
from .tensor_parallel import parallelize, parallelize_with_adapters
from .torch_private import checkpoint_wrapper, never_fall_back_to_eager


@dataclass(frozen=True)
class Scenario:
    modify: Callable[[Setup], Setup]
    sets: tuple[str, ...] = ()
    """What it decides alone. Two scenarios that set the same thing cannot combine."""
    world_size: int | None = None
    fits: Callable[[int], bool] = lambda ranks: True
    only_fsdp: str | None = None
    only_order: str | None = None
    only_frozen: bool = False
    """It is for recipes that store frozen quantized weights."""
    only_lora: bool = False
    """It is for recipes that train adapters, the float control's included."""
    dtype: Literal["bfloat16"] | None = None
    """Of the float model, in place of the recipe's."""
    cpu_collectives: bool = False
    """Even on GPUs, the process group must carry tensors that are on the CPU."""
    left_out: tuple[str, ...] = ()
    """Checks that mean nothing in it."""


MODEL = "the model"


def _model(blueprint: models.Blueprint, min_ranks: int = 1) -> Scenario:
    return Scenario(
        lambda setup: replace(setup, model=blueprint),
        sets=(MODEL,),
        fits=lambda ranks: ranks >= min_ranks,
    )


def _wrapping(setup: Setup, step: Step) -> Setup:
    return setup.with_sharding(before_sharding=(*setup.sharding.before_sharding, step))


def _with_options(setup: Setup, **options: Any) -> Setup:
    return setup.with_sharding(options={**setup.sharding.options, **options})


def _pairs(ranks: int) -> bool:
    return ranks >= 4 and ranks % 2 == 0


def _mixed(dtype: torch.dtype) -> Scenario:
    def modify(setup: Setup) -> Setup:
        setup = replace(setup, param_dtype=dtype)
        if setup.sharding.fsdp == "fsdp1":
            policy = partial(fsdp.MixedPrecision, param_dtype=dtype)
            return _with_options(setup, mixed_precision=policy)
        return _with_options(setup, mp_policy=partial(fsdp.MixedPrecisionPolicy, param_dtype=dtype))

    return Scenario(modify, sets=("param_dtype",))


def _once_sharded(step: Step) -> Callable[[Setup], Setup]:
    return lambda setup: setup.with_sharding(after_sharding=(*setup.sharding.after_sharding, step))


def warm_up(model: nn.Module, forward: Any) -> None:
    forward().sum().backward()
    model.zero_grad()


def offload_policy() -> Any:
    return fsdp.CPUOffloadPolicy(pin_memory=torch.cuda.is_available())


def _cpu_offload(setup: Setup) -> Setup:
    if setup.sharding.fsdp == "fsdp1":
        return _with_options(setup, cpu_offload=partial(fsdp.CPUOffload, offload_params=True))
    return _with_options(setup, offload_policy=offload_policy)


def recompute(model: nn.Module, blocks: list[str]) -> nn.Module:
    for name in blocks:
        model.set_submodule(name, checkpoint_wrapper(model.get_submodule(name)))
    return model if blocks else checkpoint_wrapper(model)


def compile_blocks(model: nn.Module, blocks: list[str], **options: str) -> nn.Module:
    never_fall_back_to_eager()
    for name in blocks or [""]:
        model.get_submodule(name).compile(**options)
    return model


def _compile(setup: Setup) -> Setup:
    if setup.process.launch:  # later launches only load a checkpoint, and need no compiling
        return setup
    # Inductor's fused kernels round differently from the reference's, which a quantizer magnifies.
    # This backend traces all the same, and keeps the bits.
    return _wrapping(setup, partial(compile_blocks, backend="aot_eager"))


def _inductor(setup: Setup) -> Setup:
    def compile_the_reference(model: nn.Module) -> None:
        setup.adjust_reference(model)
        compile_blocks(model, models.block_names(model))

    return replace(_wrapping(setup, compile_blocks), adjust_reference=compile_the_reference)


def in_float32(layer: Any, dtype: torch.dtype) -> None:
    """It computes in its parameters' dtype, and gives the model's back, as peft's adapters do."""
    name, _ = next(layer.named_parameters())
    layer.float()
    layer.register_forward_pre_hook(lambda _, x: (x[0].to(getattr(layer, name).dtype), *x[1:]))
    layer.register_forward_hook(lambda _, x, output: output.to(dtype))


def upcast_norms_and_adapters(model: nn.Module, dtype: torch.dtype) -> None:
    for name, layer in model.named_modules():
        own = list(layer.parameters(recurse=False))
        if ".lora_" in name:  # peft's, which cast their inputs themselves
            layer.float()
        elif own and (name.endswith("lora") or "Norm" in type(layer).__name__):
            in_float32(layer, dtype)


def _mixed_dtypes(setup: Setup) -> Setup:
    return replace(setup, after_loading=(*setup.after_loading, upcast_norms_and_adapters))


def _flat_params(setup: Setup) -> Setup:
    # A flat parameter is all frozen or all trainable, so users wrap their adapters apart.
    apart = setup.with_sharding(adapters_apart=setup.model.foreign or not setup.recipe.trainable)
    return _with_options(apart, use_orig_params=False)


def _hsdp(setup: Setup) -> Setup:
    setup = setup.with_sharding(mesh_names=("replicate", "shard"))
    if setup.sharding.fsdp == "fsdp1":
        return _with_options(setup, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD)
    return setup


def _tensor_parallel(setup: Setup) -> Setup:
    split = _wrapping(setup, parallelize if setup.recipe.trainable else parallelize_with_adapters)
    return replace(
        split.with_sharding(mesh_names=("dp", "tp"), reordered=True),
        model=models.ONE_BLOCK,
        source_of=lambda rank: setup.source_of(rank // 2),  # a pair runs the same batches
    )


@torch.no_grad()
def scale_by_stage(model: nn.Module, stage: int) -> None:
    """So that a scale which is reduced over every rank, and not over the mesh, is wrong."""
    for weight in model.parameters():
        if weight.requires_grad and stage:
            weight.copy_(weight * (1 + stage / 3))


def _sub_mesh(setup: Setup) -> Setup:
    # The stages calibrate alike, since a library cannot know the mesh before the model is sharded.
    return replace(
        setup.with_sharding(mesh_names=("stage", "dp")),
        stage=setup.process.rank // 2,
        source_of=lambda rank: setup.source_of(rank % 2),
        after_loading=(*setup.after_loading, scale_by_stage),
    )


def _no_reshard(setup: Setup) -> Setup:
    if setup.sharding.fsdp == "fsdp1":
        return _with_options(setup, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP)
    return _with_options(setup, reshard_after_forward=False)


def frozen_weights(model: nn.Module) -> set[nn.Parameter]:
    return {p for p in model.parameters() if p.ndim > 1 and not p.requires_grad}


def _ignored(setup: Setup) -> Setup:
    option = "ignored_states" if setup.sharding.fsdp == "fsdp1" else "ignored_params"
    return _with_options(setup, **{option: frozen_weights})


# In the order in which they are applied.
SCENARIOS = {
    "base": Scenario(lambda setup: setup),
    "same_data": Scenario(lambda setup: replace(setup, source_of=lambda rank: 0)),
    "single_unit": _model(models.SINGLE_LINEAR),
    "odd_dims": _model(models.ODD_DIMS),
    "uneven": Scenario(
        lambda setup: replace(setup, model=models.uneven(setup.world_size)),
        sets=(MODEL,),
        world_size=3,
        fits=lambda ranks: ranks >= 2,
    ),
    "empty_shard": _model(models.ONE_ROW_HEAD, min_ranks=2),
    "cuda_copies": Scenario(
        _once_sharded(copy_as_cuda_does), only_fsdp="fsdp2", only_order="before"
    ),
    "warm": Scenario(_once_sharded(warm_up), only_order="after"),
    "mixed_bf16": _mixed(torch.bfloat16),
    "mixed_fp16": _mixed(torch.float16),
    "mixed_dtypes": Scenario(_mixed_dtypes, dtype="bfloat16"),
    "tied": _model(models.TIED),
    "moe": _model(models.EXPERTS, min_ranks=2),
    "transformer": _model(models.DECODER),
    "rank0_load": Scenario(
        lambda setup: setup.with_sharding(rank0_load=True), fits=lambda ranks: ranks >= 2
    ),
    "cpu_offload": Scenario(_cpu_offload, cpu_collectives=True),
    "tensor_parallel": Scenario(_tensor_parallel, (MODEL, "the mesh"), world_size=4, fits=_pairs),
    "recompute": Scenario(lambda setup: _wrapping(setup, recompute)),
    "compile": Scenario(_compile, sets=("the compiler",)),
    "inductor": Scenario(_inductor, sets=("the compiler",)),
    "flat_params": Scenario(_flat_params, only_fsdp="fsdp1"),
    "hsdp": Scenario(_hsdp, ("the mesh", "the strategy"), world_size=4, fits=_pairs),
    "sub_mesh": Scenario(
        _sub_mesh,
        ("the mesh",),
        world_size=4,
        fits=_pairs,
        only_order="before",
        # These take all the ranks for one model's.
        left_out=("memory", "checkpoint", "reshard", "resume", "adapter_resume"),
    ),
    "no_reshard": Scenario(_no_reshard, sets=("the strategy",)),
    "ignored": Scenario(_ignored, only_order="before", only_lora=True, left_out=("memory",)),
}
