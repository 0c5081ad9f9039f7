"""Builds the models that the checks compare. Every call gives a new one."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from . import models, tensors
from .data import Data, derive_seed
from .lora import add_lora
from .setups import Setup
from .sharding import shard, sum_gradients_like_fsdp2
from .subjects import Subject
from .verdict import distance


def _given(setup: Setup, seed: int, other_weights: bool) -> Subject:
    """The model as the library is given it, with the batches of every rank."""
    torch.manual_seed(seed)
    with setup.under_test():
        model = setup.model.build()
    if other_weights:
        setup.model.disturb(model)
    if not (setup.library.trainable or setup.own_adapters):
        model = add_lora(model)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = setup.rounded(parameter.data)
    data = Data(setup.model.sample, setup.seed, setup.device)
    return Subject(model.to(setup.device), setup.library, data, setup.sources, setup.library.dtype)


def float_model(setup: Setup) -> Subject:
    seed = derive_seed(setup.seed, False)
    subject = _given(setup, seed, False)
    subject.model = setup.load(subject.model, None, seed)
    return subject


def _float_shapes(setup: Setup) -> dict[str, torch.Size]:
    return {name: p.shape for name, p in float_model(setup).parameters().items()}


def reference(setup: Setup, quantize: bool = True) -> Subject:
    """The same recipe on the unsharded model. Build it only while no process group exists."""
    shapes = _float_shapes(setup) if setup.param_dtype else {}
    seed = derive_seed(setup.seed, False)
    subject = _given(setup, seed, False)
    blocks = models.blocks(subject.model)
    # A model that is already sharded calibrates under its mixed-precision policy.
    if setup.param_dtype and setup.order == "after":
        subject.dtype, subject.cast = setup.dtype, shapes
    with setup.under_test("reference", shared=True):
        torch.manual_seed(setup.seed)
        subject.model = setup.load(subject.model, _quantizer(setup, subject, quantize), seed)
        setup.adjust_reference(subject.model)
    if setup.param_dtype:
        subject.dtype, subject.cast = setup.dtype, shapes
    if setup.gradients and setup.fsdp == "fsdp2":
        sum_gradients_like_fsdp2(subject.model, blocks)
    return subject


def _quantizer(
    setup: Setup, subject: Subject, quantize: bool
) -> Callable[[nn.Module], nn.Module] | None:
    return (lambda model: setup.library.quantize(model, subject.calibrate)) if quantize else None


def rounding(setup: Setup) -> float:
    """How far `param_dtype` moves the output, for weights that have no one right way to be cast.

    A frozen tensor subclass may dequantize before or after the cast, and the reference can imitate
    only one of the two. Other weights get 0: their imitation is exact.
    """
    if not setup.param_dtype or setup.library.trainable or setup.library.packed:
        return 0.0
    mixed = reference(setup)
    if not any(map(tensors.is_wrapper, mixed.model.parameters())):
        return 0.0
    exact = replace(mixed, dtype=setup.library.dtype, cast={})
    moved = distance(mixed.output(0, 0), exact.output(0, 0))
    # Quantized activations magnify it without bound.
    return min(moved, 1.25 * torch.finfo(setup.param_dtype).eps)


def load_on_rank0(setup: Setup, count: int = 1) -> None:
    """Before a check's process group exists, ready the models that rank 0 alone would load.

    As from a quantized checkpoint, they are untouched by the other ranks' stand-in weights.
    """
    if setup.rank0_load and setup.rank == 0 and setup.order == "before":
        setup.loaded.extend(reference(setup).model for _ in range(count))


def sharded(
    setup: Setup, other_weights: bool = False, other_seed: bool = False, quantize: bool = True
) -> Subject:
    """A model that is quantized and sharded in the set-up's order.

    Other weights come with another seed for the library, as a new process would have.
    """
    shapes = _float_shapes(setup) if setup.param_dtype and not setup.fsdp else {}
    loading = setup.rank0_load and not other_weights and quantize
    other = other_weights or (loading and setup.rank != 0)
    seed = derive_seed(setup.seed, other)
    library_seed = derive_seed(setup.seed, "again") if other_weights or other_seed else setup.seed
    subject = _given(setup, seed, other)
    subject.sources, subject.is_reference = [setup.source], False
    blocks = models.blocks(subject.model)
    standard = quantize and not (other_weights or other_seed)
    first = quantize and setup.order == "before"

    with setup.under_test("quantize", standard):
        torch.manual_seed(library_seed)
        subject.model = setup.load(subject.model, _quantizer(setup, subject, first), seed)
    if first and loading and setup.rank == 0:
        subject.model = setup.loaded.pop()
    with setup.under_test("shard", standard):
        if first:
            setup.after_quantizing(subject.model)
        if setup.shard:
            setup.shard(setup, subject)
        else:
            subject.model = _shard(setup, subject.model, blocks, loading)
        if setup.param_dtype:
            subject.dtype, subject.cast = setup.dtype, shapes
        for step in setup.after_sharding:
            step(subject)
    if quantize and setup.order == "after":
        with setup.under_test("quantize", standard):
            torch.manual_seed(library_seed)
            subject.model = setup.library.quantize_sharded(subject.model, subject.calibrate)
    return subject


def _shard(setup: Setup, model: nn.Module, blocks: list[str], loading: bool) -> nn.Module:
    broadcast = loading and setup.fsdp != "fsdp1"
    state = model.state_dict() if broadcast and setup.rank == 0 else {}
    for wrap in setup.before_sharding:
        model = wrap(model, blocks, setup)
    model = shard(setup, model, blocks, sync=loading)
    if broadcast:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state, options=options)
    return model
