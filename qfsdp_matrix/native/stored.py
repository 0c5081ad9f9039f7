"""The form in which a weight is pickled, by `torch.save` and by distributed checkpoints.

Checkpoints name `qfsdp_matrix.native.stored.rebuild`, so that name can never move. They name no
class, and hold nothing but plain tensors, strings and numbers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from . import codec
from .tensor import MasterWeight, QuantizedWeight, Rows, RowwiseTensor

VERSION = 1

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in codec.FLOAT_DTYPES}


def record(weight: RowwiseTensor) -> dict[str, Any]:
    return {
        "version": VERSION,
        "kind": weight.rows.kind,
        "dtype": str(weight.dtype).removeprefix("torch."),
        "shape": list(weight.shape),
        "row_length": weight.rows.length,
        "row_axis": weight.rows.axis,
        "parameter": isinstance(weight, nn.Parameter),
        "requires_grad": weight.requires_grad,
        **dict(zip(weight.PART_NAMES, weight.parts, strict=True)),
    }


def _checked(fields: dict[str, Any]) -> RowwiseTensor:
    cls = MasterWeight if "master" in fields else QuantizedWeight
    parts = [fields[name] for name in cls.PART_NAMES]
    rows = Rows(fields["kind"], int(fields["row_length"]), fields["row_axis"])
    dtype, shape = _DTYPES[fields["dtype"]], torch.Size(fields["shape"])
    if rows.kind not in codec.LARGEST_CODE:
        raise ValueError(f"unknown kind {rows.kind!r}")
    if shape.numel() != parts[0].numel() or not -parts[0].ndim <= rows.axis < 0:
        raise ValueError("the data does not fit the shape")
    scales_shape = list(parts[0].shape)
    scales_shape[rows.axis] = 1
    expected = [dtype] if cls is MasterWeight else [torch.int8, torch.float32]
    scales_fit = all(list(part.shape) == scales_shape for part in parts[1:])
    if [part.dtype for part in parts] != expected or not scales_fit:
        raise ValueError("the data has the wrong dtype, or the scales do not fit it")
    return cls(parts, rows, dtype, shape)


def rebuild(fields: dict[str, Any]) -> Tensor:
    if fields.get("version") != VERSION:
        raise ValueError(
            f"This quantized weight is stored in format version {fields.get('version')}, and this "
            f"release reads version {VERSION}. Upgrade qfsdp-matrix to load it."
        )
    try:
        weight = _checked(fields)
        if fields["parameter"]:
            return nn.Parameter(weight, fields["requires_grad"])
        return weight.requires_grad_(fields["requires_grad"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"A stored quantized weight is damaged: {error!r}") from error


def _reduce(self: RowwiseTensor, protocol: Any) -> Any:
    return rebuild, (record(self),)


RowwiseTensor.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
torch.serialization.add_safe_globals([rebuild])
