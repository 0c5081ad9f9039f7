"""Weights for FSDP1, which flattens a unit's parameters into one plain tensor of one float dtype.

The parameter is a 1-D tensor of that dtype whose *bytes* are a header, the scales and the codes.
While its module runs, hooks show the module a `QuantizedWeight` over those bytes instead.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import codec
from .tensor import QuantizedWeight, Rows

VERSION = 1
# Keeps the codes as well aligned as the parameter is, for the int8 kernel.
_ALIGNMENT = 32
_UNPACKERS = "_qfsdp_unpackers"


def _header(kind: str) -> bytes:
    # Its low bits are not zero, so it does not survive a cast or an optimizer step.
    return f"qfsdp packed v{VERSION} {kind}".encode().ljust(_ALIGNMENT, b".")


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass
class Unpacker:
    """The hooks of one module that holds a packed weight under `name`."""

    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    _verified: bool = False
    # What FSDP1 had put in the module's __dict__, for each call in progress.
    _hidden: list[Tensor | None] = field(default_factory=list)

    def _spans(self) -> tuple[slice, slice]:
        scales = slice(_ALIGNMENT, _ALIGNMENT + 4 * math.prod(self.shape[:-1]))
        start = _aligned(scales.stop)
        return scales, slice(start, start + math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return _aligned(self._spans()[1].stop)

    def pack(self, weight: Tensor) -> Tensor:
        return self.join(*codec.encode(weight, self.kind))

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        scales_span, codes_span = self._spans()
        data = codes.new_zeros(self.nbytes)
        data[:_ALIGNMENT] = torch.tensor(list(_header(self.kind)), device=data.device)
        data[scales_span] = scales.flatten().view(torch.int8)
        data[codes_span] = codes.flatten()
        return data.view(self.dtype)

    def unpack(self, packed: Tensor, compute_dtype: torch.dtype) -> QuantizedWeight:
        if isinstance(packed, DTensor):
            raise NotImplementedError(
                "Tensor parallel is not supported on a weight packed for FSDP1. Leave out "
                "for_fsdp1=True, and use fully_shard."
            )
        if packed.dtype != self.dtype:
            raise NotImplementedError(
                f"Casting a weight packed for FSDP1 from {self.dtype} to {packed.dtype} is not "
                "supported: it destroys the codes. Cast the model before quantize_ and leave "
                "MixedPrecision's param_dtype unset, or use fully_shard."
            )
        scales_span, codes_span = self._spans()
        if packed.numel() * packed.itemsize != self.nbytes:
            raise RuntimeError(
                "This packed weight is not whole. Call the FSDP1 module that wraps this layer, "
                "so that it gathers the weight first."
            )
        data = packed.detach().view(torch.int8)
        # Reading from a GPU makes the host wait, so there it is done once, and after each load.
        if data.is_cpu or not (self._verified or data.is_meta):
            self._verify(data)
        # The clone aligns the scales: in a 16-bit flat parameter they may start on any element.
        scales = data[scales_span].clone().view(torch.float32).view(*self.shape[:-1], 1)
        rows = Rows(self.kind, self.shape[-1])
        return QuantizedWeight((data[codes_span].view(self.shape), scales), rows, compute_dtype)

    def _verify(self, data: Tensor) -> None:
        if data[:_ALIGNMENT].tolist() != list(_header(self.kind)):
            raise ValueError(
                f"This parameter no longer holds a packed {self.kind} weight of version {VERSION}. "
                "It was cast, trained, left uninitialized or loaded from another format. Load a "
                "checkpoint saved with the same kind and dtype, or quantize the float model again."
            )
        self._verified = True

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.show)
        module.register_forward_hook(self.hide, always_call=True)
        module.register_load_state_dict_post_hook(self.distrust)
        vars(module).setdefault(_UNPACKERS, {})[self.name] = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def show(self, module: nn.Module, args: Any) -> None:
        # The parameter cannot be cast along with the rest of a model, so it follows its input.
        floats = args and isinstance(args[0], Tensor) and args[0].dtype in codec.FLOAT_DTYPES
        weight = self.unpack(getattr(module, self.name), args[0].dtype if floats else self.dtype)
        # An entry in __dict__ shadows the parameter without unregistering it.
        self._hidden.append(vars(module).get(self.name))
        vars(module)[self.name] = weight

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hide(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._hidden:  # `show`, or a hook before it, raised
            return
        previous = self._hidden.pop()
        if previous is None:
            del vars(module)[self.name]
        else:
            vars(module)[self.name] = previous

    def distrust(self, module: nn.Module, incompatible_keys: Any) -> None:
        self._verified = False


def unpacker_of(module: nn.Module, name: str) -> Unpacker | None:
    found: Unpacker | None = vars(module).get(_UNPACKERS, {}).get(name)
    return found
