"""`prepare_`: gives each quantized layer one plain parameter in place of its tensors."""

import warnings
from collections import Counter
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from . import find, layout, libraries, overrides, torch_private
from .carrier import Carrier
from .layer import Layer, layers_of
from .layout import FLOATS
from .packing import pack

M = TypeVar("M", bound=nn.Module)

# Earlier, FSDP2 makes each shard trainable for a moment, which an integer tensor cannot be.
_FSDP2_TAKES_BYTES = torch.__version__ >= "2.13"
if not _FSDP2_TAKES_BYTES:
    torch_private.have_fsdp2_gather_bytes(Carrier)


def prepare_(model: M, *, for_fsdp1: bool = False, storage_dtype: torch.dtype | None = None) -> M:
    """Make the frozen quantized layers of `model` shardable, in place, and return `model`.

    Call it after quantizing and before sharding, on every rank. It runs no collective, and skips
    layers that it has prepared before. If it refuses a layer, it has changed nothing.

    Args:
        for_fsdp1: Hold the bytes in a float parameter, the only kind that FSDP1 takes.
        storage_dtype: That parameter's dtype. By default it is the dtype of the model's frozen
            float parameters. Under FSDP1 mixed precision, it must be the policy's `param_dtype`.
    """
    return prepare_in_(None, model, for_fsdp1, storage_dtype)


def prepare_in_(
    folder: Path | None, model: M, for_fsdp1: bool, storage_dtype: torch.dtype | None
) -> M:
    """`prepare_`, with the bytes in files under `folder` if there is one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare_ takes an nn.Module, not {type(model).__name__}.")
    as_floats = for_fsdp1 or not _FSDP2_TAKES_BYTES
    if storage_dtype is not None and not as_floats:
        raise ValueError("storage_dtype needs for_fsdp1=True. FSDP2 never casts the bytes.")
    if storage_dtype is not None and storage_dtype not in FLOATS:
        raise ValueError(f"storage_dtype must be one of {FLOATS}, not {storage_dtype}.")
    prepared = layers_of(model)
    for layer in prepared:
        dtype = layer.layout.dtype
        if dtype.is_floating_point != as_floats or storage_dtype not in (None, dtype):
            raise NotImplementedError(
                f"Preparing {layer.label} for sharding again with other arguments is not "
                f"supported: its bytes are held as {dtype}. Start from the unprepared model."
            )
    found = find.layers(model, (module for layer in prepared for module in layer.modules()))
    if not found and not prepared:
        warnings.warn(
            "shardable.prepare_ found no quantized weights, and changed nothing. Quantize the "
            "model first. Simulated quantization keeps float weights, which shard as they are.",
            stacklevel=3,
        )
    dtype = (storage_dtype or _float_dtype(model, found, prepared)) if as_floats else torch.uint8

    libraries.settle_(part for layer in found for part in layer.parts.values())
    tied: dict[layout.Extent, list[find.Found]] = {}
    for candidate in found:
        tied.setdefault(layout.extent(candidate.codes()), []).append(candidate)
    for group in tied.values():  # one at a time, so that only one layer's bytes exist twice
        _prepare_tied(group, dtype, folder)
    if found:
        overrides.install_(model)
        _warn_of_float_experts(model)
    return model


def _prepare_tied(group: list[find.Found], dtype: torch.dtype, folder: Path | None) -> None:
    shared, forms, parameter = pack(group, dtype, folder)
    for layer in group:
        Layer(layer, shared, forms, parameter, is_tied=len(group) > 1)


def _warn_of_float_experts(model: nn.Module) -> None:
    experts = {
        f"{path}.{name}": parameter.nbytes
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if find.is_fused_experts(module, parameter)
    }
    if experts:
        share = sum(experts.values()) / sum(p.nbytes for p in model.parameters())
        warnings.warn(
            f"The fused experts, such as {next(iter(experts))}, are still float, and hold "
            f"{share:.0%} of the model's bytes. With a bitsandbytes 4-bit config, load the model "
            "with shardable.from_pretrained(..., quantize_experts=True). Or call "
            "bitsandbytes.nn.parametrize.replace_parameter_4bit on each, and then prepare_.",
            stacklevel=4,
        )


def _float_dtype(model: nn.Module, found: list[find.Found], prepared: list[Layer]) -> torch.dtype:
    """The dtype that lets the bytes share a flat parameter with most of their neighbours."""
    if prepared:
        return prepared[0].layout.dtype
    carried = [value for layer in found for value in layer.values().values()]
    leaving = set(map(id, carried))
    staying = [p for p in model.parameters() if id(p) not in leaving and p.dtype in FLOATS]
    voters = [p for p in staying if not p.requires_grad] or staying
    if not voters:
        voters = [v for v in carried if isinstance(v, nn.Parameter) and v.dtype in FLOATS]
    votes = Counter(parameter.dtype for parameter in voters)
    return votes.most_common(1)[0][0] if votes else torch.float32
