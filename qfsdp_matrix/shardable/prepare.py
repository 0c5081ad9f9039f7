"""`prepare_`: gives each quantized layer one plain parameter in place of its tensors."""

import warnings
from collections import Counter
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from . import backends
from .core import discovery, layout
from .core.discovery import Found
from .core.files import Store
from .core.layer import Layer, layers_of, unprepared
from .core.layout import FLOATS
from .core.packing import pack
from .packed import convert_

M = TypeVar("M", bound=nn.Module)

# Earlier, FSDP2 makes each shard trainable for a moment, which an integer tensor cannot be.
FSDP2_TAKES_BYTES = torch.__version__ >= "2.13"


def prepare_(model: M, *, for_fsdp1: bool = False, storage_dtype: torch.dtype | None = None) -> M:
    """Make the frozen quantized layers of `model` shardable, in place, and return `model`.

    Call it after quantizing and before sharding, on every rank. It runs no collective, and skips
    layers that it has prepared before. If it refuses a layer, it has changed nothing.

    Args:
        for_fsdp1: Hold the bytes in a float parameter now. FSDP1's constructor would see to that.
        storage_dtype: That parameter's dtype. By default it is the dtype of the model's frozen
            float parameters.
    """
    return prepare_in_(None, model, for_fsdp1, storage_dtype)


def prepare_in_(
    store: Store | None, model: M, for_fsdp1: bool, storage_dtype: torch.dtype | None
) -> M:
    """`prepare_`, with the bytes in `store` if there is one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare_ takes an nn.Module, not {type(model).__name__}.")
    as_floats = for_fsdp1 or not FSDP2_TAKES_BYTES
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
    convert_(model)
    found = unprepared(model)
    for each in found:
        discovery.check(each)
    if not found and not prepared:
        warnings.warn(
            "shardable.prepare_ found no quantized weights, and changed nothing. Quantize the "
            "model first. Simulated quantization keeps float weights, which shard as they are.",
            stacklevel=3,
        )
    if as_floats and storage_dtype is None:
        storage_dtype = prepared[0].layout.dtype if prepared else neighbours_dtype(model, found)
    prepare_layers_(found, storage_dtype or torch.uint8, store)
    if found:
        _warn_of_float_experts(model)
    return model


def prepare_layers_(found: list[Found], dtype: torch.dtype, store: Store | None = None) -> None:
    """Each of them has passed `discovery.check`."""
    by_backend: dict[backends.Backend, list[nn.Module]] = {}
    for layer in found:
        by_backend.setdefault(backends.of(layer.parts[""]), []).append(layer.parts[""])
    for backend, modules in by_backend.items():
        backend.normalize_(modules)
    tied: dict[layout.Extent, list[Found]] = {}
    for layer in found:
        tied.setdefault(layout.extent(layer.codes()), []).append(layer)
    for group in tied.values():  # one at a time, so that only one layer's bytes exist twice
        packed = pack(group, dtype, store)
        for layer in group:
            Layer(layer, packed, is_tied=len(group) > 1)


def store_as_(layers: list[Layer], dtype: torch.dtype) -> None:
    """Have these layers, which are not sharded, hold the same bytes as `dtype`."""
    tied: dict[int, list[Layer]] = {}
    for layer in layers:
        layer.commit()
        if layer.layout.dtype != dtype:
            tied.setdefault(id(layer.packed()), []).append(layer)
    for group in tied.values():
        packed, new = group[0].packed(), replace(group[0].layout, dtype=dtype)
        if not packed.is_meta:
            group[0].layout.check(packed, group[0].label)
        packed.data = packed.data.view(dtype)
        packed.data.view(torch.uint8)[: layout.HEADER_BYTES].copy_(new.header_tensor())
        for layer in group:
            layer.store_as_(new)


def neighbours_dtype(model: nn.Module, found: list[Found]) -> torch.dtype:
    """The dtype that lets the bytes share a flat parameter with most of their neighbours."""
    carried = [value for layer in found for value in layer.values().values()]
    leaving = {*map(id, carried), *(id(layer.packed()) for layer in layers_of(model))}
    staying = [p for p in model.parameters() if id(p) not in leaving and p.dtype in FLOATS]
    voters = [p for p in staying if not p.requires_grad] or staying
    if not voters:
        voters = [v for v in carried if isinstance(v, nn.Parameter) and v.dtype in FLOATS]
    votes = Counter(parameter.dtype for parameter in voters)
    return votes.most_common(1)[0][0] if votes else torch.float32


def _warn_of_float_experts(model: nn.Module) -> None:
    experts = {
        f"{path}.{name}": parameter.nbytes
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if discovery.is_fused_experts(module, parameter)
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
