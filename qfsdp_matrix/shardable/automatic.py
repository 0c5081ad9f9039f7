"""What `enable` does with a model that is about to be sharded: prepare it, leave it or stop."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from . import backends, notice, patches, torch_private
from .core import discovery
from .core.discovery import Found
from .core.layer import layers_of, unprepared
from .export.ranks import Ranks
from .packed import convert_
from .prepare import FSDP2_TAKES_BYTES, neighbours_dtype, prepare_layers_

_decided: list[None] = []


@dataclass
class Sharding:
    """The job's settings."""

    version: int
    param_dtype: torch.dtype | None
    device_type: str
    ignored: set[int] = field(default_factory=set)
    """The ids of the parameters that the job keeps out of FSDP."""
    loads_from_rank_0: bool = False
    groups: Sequence[Any] = (None,)
    """The process groups over which the model is sharded or replicated."""


@contextlib.contextmanager
def decided() -> Iterator[None]:
    """Inside, FSDP is given parts of a model that `prepare_` has seen whole."""
    _decided.append(None)
    try:
        yield
    finally:
        _decided.pop()


def has_to_decide() -> bool:
    return patches.is_enabled() and not _decided


def prepare_(model: nn.Module, sharding: Sharding, has_adapters: bool) -> None:
    told = notice.current()
    told.has_adapters |= has_adapters
    convert_(model)
    found = [layer for layer in unprepared(model) if _is_to_be_sharded(layer, sharding)]
    if not found:
        told.was_prepared |= bool(layers_of(model))
        return
    refusal = _why_not(found, sharding)
    # Ranks that chose differently would gather different parameters, and hang.
    if not Ranks(model).all_say(refusal is None, sharding.groups):
        told.refusal = refusal = refusal or "Another rank cannot prepare its copy of the model."
        _stop_if_wrong(found, sharding, refusal)
        return
    told.prepared.update(type(layer.parts[""]).__name__ for layer in found)
    as_bytes = sharding.version == 2 and FSDP2_TAKES_BYTES
    prepare_layers_(found, torch.uint8 if as_bytes else neighbours_dtype(model, found))


def _is_to_be_sharded(layer: Found, sharding: Sharding) -> bool:
    if torch_private.is_sharded(layer.parts[""]) or not discovery.is_certain(layer):
        return False
    return sharding.ignored.isdisjoint(map(id, layer.parameters()))


def _why_not(found: list[Found], sharding: Sharding) -> str | None:
    for layer in found:
        try:
            discovery.check(layer)
        except NotImplementedError as error:
            return str(error)
        if layer.codes().is_meta and not sharding.loads_from_rank_0:
            return (
                f"{layer.label} is on the meta device, so the job will load it in its library's "
                "format. Load it before it is sharded."
            )
    return None


def _stop_if_wrong(found: list[Found], sharding: Sharding, refusal: str) -> None:
    for layer in found:
        module = layer.parts[""]
        for codes in backends.of(module).float_codes(module):
            is_cast = sharding.param_dtype not in (None, codes.dtype)
            # There FSDP2 copies 16-bit floats through float32, which rewrites their NaN patterns.
            on_cuda = sharding.version == 2 and sharding.device_type == "cuda"
            if is_cast or (on_cuda and codes.itemsize == 2):
                raise RuntimeError(
                    f"qfsdp-matrix fix has stopped this job, which would compute wrongly: FSDP "
                    f"takes the quantized weight of {layer.label} for {codes.dtype} numbers, and "
                    f"would change its bits. {refusal}"
                )
