"""Builds the models that the checks compare. Every call gives a new one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from . import models, tensors
from .data import derive_seed, seed_torch
from .lora import add_lora
from .setups import Setup
from .sharding import assignments, sum_gradients_like_fsdp2
from .subjects import Subject
from .verdict import distance

Quantize = Callable[[nn.Module, Callable[[nn.Module], None]], nn.Module]
"""Takes a model and the function that calibrates it, and returns the quantized model."""


def _given(setup: Setup, other_weights: bool) -> Subject:
    """The model as the library is given it, with the batches of every rank."""
    seed_torch(derive_seed(setup.seed, other_weights))
    with setup.under_test():
        model = setup.model.build()
    if other_weights:
        setup.model.disturb(model)
    if not (setup.recipe.trainable or setup.load):
        model = add_lora(model.requires_grad_(False))
    if not setup.is_float32:
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = setup.rounded(parameter.data)
    return Subject(model.to(setup.process.device), setup, setup.sources, setup.float_dtype)


def _load(
    setup: Setup, subject: Subject, other_weights: bool, quantize: bool, using: Quantize | None
) -> None:
    def call(model: nn.Module) -> nn.Module:
        return (using or setup.quantize)(model, subject.calibrate)

    if setup.load:
        seed = derive_seed(setup.seed, other_weights)
        subject.model = setup.load(subject.model, call if quantize else None, seed)
    elif quantize:
        subject.model = call(subject.model)
    for step in setup.after_loading:
        setup.run(step, model=subject.model)


def float_model(setup: Setup) -> Subject:
    subject = _given(setup, False)
    _load(setup, subject, False, False, None)
    return subject


def _float_shapes(setup: Setup) -> dict[str, torch.Size]:
    return {name: p.shape for name, p in float_model(setup).parameters().items()}


def reference(setup: Setup, quantize: bool = True) -> Subject:
    """The same recipe on the unsharded model. Build it only while no process group exists."""
    shapes = _float_shapes(setup) if setup.param_dtype else None
    subject = _given(setup, False)
    like_fsdp2 = setup.sharding.fsdp == "fsdp2"
    blocks = models.block_names(subject.model) if like_fsdp2 else []
    # A model that is already sharded calibrates under its mixed-precision policy.
    if setup.param_dtype and setup.sharding.order == "after":
        subject.dtype, subject.cast = setup.dtype, shapes
    with setup.under_test("reference", shared=True):
        seed_torch(setup.seed)
        _load(setup, subject, False, not setup.stand_in and quantize, None)
        setup.adjust_reference(subject.model)
    if setup.param_dtype:
        subject.dtype, subject.cast = setup.dtype, shapes
    if like_fsdp2:
        sum_gradients_like_fsdp2(subject.model, blocks)
    return subject


def rounding(setup: Setup) -> float:
    """How far `param_dtype` moves the output, for weights that have no one right way to be cast.

    A frozen tensor subclass may dequantize before or after the cast, and the reference can imitate
    only one of the two. Other weights get 0: their imitation is exact.
    """
    if not setup.param_dtype or setup.recipe.trainable or setup.recipe.weight == "packed":
        return 0.0
    mixed = reference(setup)
    if not any(map(tensors.is_wrapper, mixed.model.parameters())):
        return 0.0
    exact = replace(mixed, dtype=setup.float_dtype, cast=None)
    moved = distance(mixed.output(0, 0), exact.output(0, 0))
    # Quantized activations magnify it without bound.
    return min(moved, 1.25 * torch.finfo(setup.param_dtype).eps)


def load_on_rank0(setup: Setup, count: int = 1) -> None:
    """Before a check's process group exists, ready the models that rank 0 alone would load.

    As from a quantized checkpoint, they are untouched by the other ranks' stand-in weights.
    """
    if setup.sharding.rank0_load and setup.process.rank == 0 and setup.sharding.order == "before":
        setup.process.loaded.extend(reference(setup).model for _ in range(count))


def sharded(
    setup: Setup,
    other_weights: bool = False,
    other_seed: bool = False,
    quantize: bool = True,
    using: Quantize | None = None,
) -> Subject:
    """A model that is quantized and sharded in the set-up's order.

    Other weights come with another seed for the library, as a new process would have. `using`
    stands in for the library's call.
    """
    if not quantize:
        options = {**setup.sharding.options, **setup.sharding.float_options}
        setup = setup.with_sharding(options=options)
    shapes = _float_shapes(setup) if setup.param_dtype and not setup.sharding.fsdp else None
    loading = setup.sharding.rank0_load and not other_weights and quantize
    other = other_weights or (loading and setup.process.rank != 0)
    seed = derive_seed(setup.seed, "again") if other_weights or other_seed else setup.seed
    subject = _given(setup, other)
    subject.sources, subject.is_reference = [setup.source], False
    blocks = models.block_names(subject.model)
    standard = quantize and not (other_weights or other_seed)
    first = setup.sharding.order == "before" and quantize

    with setup.under_test("quantize", standard):
        seed_torch(seed)
        _load(setup, subject, other, first, using)
    if loading and first and setup.process.rank == 0:
        subject.model = setup.process.loaded.pop()
    with setup.under_test("shard", standard):
        for step in setup.sharding.after_quantizing if first else ():
            setup.run(step, model=subject.model)
        if setup.sharding.shard:
            setup.sharding.shard(setup, subject)
        else:
            steps = assignments(setup.sharding, loading)
            subject.model = setup.assign(steps, model=subject.model, blocks=blocks)["model"]
        if setup.param_dtype:
            subject.dtype, subject.cast = setup.dtype, shapes
        for step in setup.sharding.after_sharding:
            batch = subject.input(setup.source, "warm")
            forward = partial(subject.call, batch.requires_grad_(batch.is_floating_point()))
            setup.run(step, model=subject.model, forward=forward)
    if setup.sharding.order == "after" and quantize:
        with setup.under_test("quantize", standard):
            seed_torch(seed)
            call = using or partial(setup.quantize, sharded=True)
            subject.model = call(subject.model, subject.calibrate)
    return subject
