"""Builds the models that the checks compare. Every call gives a new one."""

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


def float_model(setup: Setup, other_weights: bool = False) -> Subject:
    """The model as the library is given it, with the batches of every rank."""
    torch.manual_seed(derive_seed(setup.seed, other_weights))
    with setup.under_test():
        model = setup.model.build()
    if other_weights:
        setup.model.disturb(model)
    if not setup.library.trainable:
        model = add_lora(model)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = setup.rounded(parameter.data)
    data = Data(setup.model.sample, setup.seed, setup.device)
    return Subject(model.to(setup.device), setup.library, data, setup.sources, setup.library.dtype)


def reference(setup: Setup, quantize: bool = True) -> Subject:
    """The same recipe on the unsharded model. Build it only while no process group exists."""
    subject = float_model(setup)
    shapes = {name: p.shape for name, p in subject.parameters().items()}
    blocks = models.blocks(subject.model)
    mixed = replace(subject, dtype=setup.dtype, cast=shapes if setup.param_dtype else {})
    if quantize:
        # A model that is already sharded calibrates under its mixed-precision policy.
        calibrating = mixed if setup.order == "after" else subject
        with setup.under_test("reference", shared=True):
            torch.manual_seed(setup.seed)
            mixed.model = setup.library.quantize(subject.model, calibrating.calibrate)
            setup.adjust_reference(mixed.model)
    if setup.fsdp == "fsdp2":
        sum_gradients_like_fsdp2(mixed.model, blocks)
    return mixed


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
    seed = derive_seed(setup.seed, "again") if other_weights or other_seed else setup.seed
    loading = setup.rank0_load and not other_weights and quantize
    subject = float_model(setup, other_weights or (loading and setup.rank != 0))
    subject.sources, subject.is_reference = [setup.source], False
    shapes = {name: p.shape for name, p in subject.parameters().items()}
    blocks = models.blocks(subject.model)
    standard = quantize and not (other_weights or other_seed)

    if quantize and setup.order == "before":
        with setup.under_test("quantize", standard):
            torch.manual_seed(seed)
            subject.model = setup.library.quantize(subject.model, subject.calibrate)
        if loading and setup.rank == 0:
            subject.model = setup.loaded.pop()
        with setup.under_test("shard", standard):
            setup.after_quantizing(subject.model)
    with setup.under_test("shard", standard):
        subject.model = _shard(setup, subject.model, blocks, loading)
        subject.dtype = setup.dtype
        subject.cast = shapes if setup.param_dtype and not setup.fsdp else {}
        for step in setup.after_sharding:
            step(subject)
    if quantize and setup.order == "after":
        with setup.under_test("quantize", standard):
            torch.manual_seed(seed)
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
