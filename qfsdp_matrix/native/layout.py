"""Ops that move or copy a weight's data and keep its type.

The rule for all of them: across the rows, do the same to the values and to the scales; along a
row, do it to the values alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import codec, shards, torch_private
from .tensor import MasterWeight, QuantizedWeight, Rows, RowwiseTensor, implements, inexact

aten = torch.ops.aten


def require_rows(op: object, weight: RowwiseTensor) -> None:
    if weight.flattened:
        raise inexact(op, f"its rows cannot be told apart in the shape {tuple(weight.shape)}")


def _from_end(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"Dimension {dim} is out of range for a tensor of {ndim} dimensions")
    return dim % ndim - ndim


def _scales_shape(shape: Sequence[int], axis: int) -> list[int]:
    result = list(shape)
    result[axis] = 1
    return result


def _along(weight: RowwiseTensor, dim: int, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The parts after `change`, which acts on dimension `dim` only."""
    values, *scales = weight.parts
    if _from_end(dim, weight.ndim) == weight.rows.axis:
        return [change(values), *scales]
    return [change(part) for part in weight.parts]


def _owning(weight: RowwiseTensor, parts: list[Tensor]) -> RowwiseTensor:
    """Wrap the result of a copying op, with scales of its own even if the op left them alone."""
    parts = [
        new.clone() if new is old else new for new, old in zip(parts, weight.parts, strict=True)
    ]
    return type(weight)(parts, weight.rows.copied(), weight.dtype)


# Views


@implements(aten.detach, aten.alias)
def _alias(op: Any, weight: RowwiseTensor) -> RowwiseTensor:
    return weight.view_of([op(part) for part in weight.parts], shape=weight.shape)


@implements(aten.slice.Tensor)
def _slice(
    op: Any,
    weight: RowwiseTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> RowwiseTensor:
    require_rows(op, weight)
    parts = _along(weight, dim, lambda part: aten.slice.Tensor(part, dim, start, end, step))
    rows = weight.rows
    if parts[0].size(rows.axis) != weight.size(rows.axis):
        rows = rows._replace(shares_scales=True)
    return weight.view_of(parts, rows)


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, weight: RowwiseTensor, sizes: Any, dim: int = 0) -> list[RowwiseTensor]:
    require_rows(op, weight)
    pieces, start = [], 0
    for values in op(weight.parts[0], sizes, dim):
        pieces.append(_slice(op, weight, dim, start, start + values.size(dim)))
        start += values.size(dim)
    return pieces


@implements(aten.select.int)
def _select(op: Any, weight: RowwiseTensor, dim: int, index: int) -> RowwiseTensor:
    require_rows(op, weight)
    dim, axis = _from_end(dim, weight.ndim), weight.rows.axis
    if dim == axis:
        raise inexact(op, "one column has no rows left to scale (a slice of width 1 does)")
    rows = weight.rows._replace(axis=axis + 1 if dim > axis else axis)
    return weight.view_of([part.select(dim, index) for part in weight.parts], rows)


@implements(aten.unbind.int)
def _unbind(op: Any, weight: RowwiseTensor, dim: int = 0) -> list[RowwiseTensor]:
    return [_select(op, weight, dim, index) for index in range(weight.size(dim))]


@implements(aten.permute.default)
def _permute(op: Any, weight: RowwiseTensor, dims: Sequence[int]) -> RowwiseTensor:
    require_rows(op, weight)
    parts = [part.permute(list(dims)) for part in weight.parts]
    axis = [_from_end(dim, weight.ndim) for dim in dims].index(weight.rows.axis) - weight.ndim
    return weight.view_of(parts, weight.rows._replace(axis=axis))


@implements(aten.transpose.int, aten.t.default)
def _transpose(op: Any, weight: RowwiseTensor, first: int = 0, second: int = -1) -> RowwiseTensor:
    dims = list(range(weight.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(op, weight, dims)


@implements(aten.expand.default)
def _expand(op: Any, weight: RowwiseTensor, size: Sequence[int], **_: Any) -> RowwiseTensor:
    require_rows(op, weight)
    values, *scales = weight.parts
    scales = [part.expand(_scales_shape(size, weight.rows.axis)) for part in scales]
    return weight.view_of([values.expand(size), *scales])


def _axis_after_view(old: Sequence[int], axis: int, new: Sequence[int]) -> int | None:
    """The dimension of `new` that holds just what `axis` of `old` held, if there is one."""
    inner = math.prod(old[axis:][1:])
    for candidate in range(-1, -len(new) - 1, -1):
        if new[candidate] == old[axis] and math.prod(new[candidate:][1:]) == inner:
            return candidate
    return None


@implements(aten.view.default, torch_private.UNSAFE_VIEW, torch_private.RESHAPE_ALIAS)
def _view(op: Any, weight: RowwiseTensor, size: Sequence[int], *_: Any) -> RowwiseTensor:
    values, *scales = weight.parts
    viewed = values.view(size)
    axis = _axis_after_view(values.shape, weight.rows.axis, viewed.shape)
    if axis is not None:
        scales = [part.view(_scales_shape(viewed.shape, axis)) for part in scales]
        return weight.view_of([viewed, *scales], weight.rows._replace(axis=axis))
    if not values.is_contiguous():
        raise inexact(op, "this view would split the rows of a tensor that is not contiguous")
    return weight.view_of(weight.parts, shape=viewed.shape)


@implements(aten.unsqueeze.default, aten.squeeze)
def _view_with_unit_dims(op: Any, weight: RowwiseTensor, *args: Any) -> RowwiseTensor:
    values = weight.parts[0].view(weight.shape)
    return _view(op, weight, op(values, *args).shape)


@implements(aten.as_strided.default)
def _as_strided(
    op: Any,
    weight: RowwiseTensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> RowwiseTensor:
    # The wrapper's own offset is always 0, wherever its parts lie in their storage.
    if not storage_offset:
        if tuple(size) == weight.shape and tuple(stride) == weight.stride():
            return _alias(aten.alias.default, weight)
        dense = all(
            length <= 1 or step == math.prod(size[dim + 1 :])
            for dim, (length, step) in enumerate(zip(size, stride, strict=True))
        )
        if dense and weight.is_contiguous():
            if math.prod(size) == weight.numel():
                return _view(op, weight, size)
            if tuple(size[1:]) == weight.shape[1:] and size[0] < weight.size(0):
                return _slice(op, weight, 0, 0, size[0])
    raise inexact(op, "these strides would part the values from their scales")


# Copies


@implements(aten.clone.default, torch_private.PIN_MEMORY)
def _clone(op: Any, weight: RowwiseTensor, *args: Any, **options: Any) -> RowwiseTensor:
    parts = [op(part, *args, **options) for part in weight.parts]
    return type(weight)(parts, weight.rows.copied(), weight.dtype, weight.shape)


@implements(torch_private.TO_COPY, aten.empty_like.default)
def _convert(
    op: Any, weight: RowwiseTensor, *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    dtype = dtype or weight.dtype
    if dtype not in codec.FLOAT_DTYPES:
        if op is aten.empty_like.default:
            return _plain_like(op, weight, dtype=dtype, **options)
        raise inexact(f"A cast to {dtype}", "only 16, 32 and 64-bit floats can stand for it")
    # A cast leaves codes and scales alone, and changes only the dtype that they compute in.
    if isinstance(weight, MasterWeight):
        options["dtype"] = dtype
    parts = [op(part, **options) for part in weight.parts]
    return type(weight)(parts, weight.rows.copied(), dtype, weight.shape)


@implements(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def _plain_like(op: Any, weight: RowwiseTensor, *args: Any, **options: Any) -> Tensor:
    """Gradients and optimizer state start from these, and must not be quantized."""
    options["dtype"] = options.get("dtype") or weight.dtype
    result: Tensor = op(weight.parts[0].view(weight.shape), *args, **options)
    return result


@implements(aten.new_zeros.default, aten.new_empty.default)
def _new(
    op: Any,
    weight: RowwiseTensor,
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    dtype = dtype or weight.dtype
    values, *scales = weight.parts
    if not size or dtype not in codec.FLOAT_DTYPES:
        plain: Tensor = op(values, size, dtype=dtype, **options)
        return plain
    rows = weight.rows.copied()
    if weight.flattened or len(size) != weight.ndim:
        rows = Rows(rows.kind, size[-1])
    elif size[rows.axis] != weight.size(rows.axis):
        rows = rows._replace(length=size[rows.axis])
    parts = [op(values, size, dtype=values.dtype if scales else dtype, **options)]
    # Zero even for new_empty, so that whatever the codes hold dequantizes to a finite number.
    parts += [part.new_zeros(_scales_shape(size, rows.axis), **options) for part in scales]
    return type(weight)(parts, rows, dtype)


@implements(aten.index_select.default)
def _index_select(op: Any, weight: RowwiseTensor, dim: int, index: Tensor) -> RowwiseTensor:
    require_rows(op, weight)
    return _owning(weight, _along(weight, dim, lambda part: part.index_select(dim, index)))


@implements(aten.index.Tensor)
def _index(op: Any, weight: RowwiseTensor, indices: Sequence[Tensor | None]) -> RowwiseTensor:
    require_rows(op, weight)
    *skipped, index = indices
    if index is None or any(other is not None for other in skipped):
        raise inexact(op, "it can be indexed in one dimension at a time")
    dim = len(skipped)
    # Any other index changes the rank, which is safe only ahead of the rows' own dimension.
    if index.ndim != 1 and (index.dtype == torch.bool or dim >= weight.ndim + weight.rows.axis):
        raise inexact(op, "this index would mix values from different rows")
    return _owning(weight, _along(weight, dim, lambda part: op(part, indices)))


@implements(aten.constant_pad_nd.default)
def _pad(op: Any, weight: RowwiseTensor, pad: Sequence[int], value: float = 0) -> RowwiseTensor:
    require_rows(op, weight)
    if value != 0:
        raise inexact(op, "zero is the only value that every row can hold")
    values, *scales = weight.parts
    start = 2 * (-weight.rows.axis - 1)
    across = [0 if i in (start, start + 1) else amount for i, amount in enumerate(pad)]
    return _owning(weight, [op(values, pad), *(op(part, across) for part in scales)])


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or first.is_meta or torch.equal(first, second.to(first.device))


@implements(aten.cat.default)
def _cat(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> RowwiseTensor:
    if any(isinstance(tensor, RowwiseTensor) and tensor.flattened for tensor in tensors):
        raise NotImplementedError(
            "Joining flattened quantized weights, as FSDP1 and DDP do, is not supported. Use "
            "fully_shard, or call quantize_(model, kind, for_fsdp1=True) before wrapping."
        )
    # torch.cat skips tensors of shape (0,), and sharding code makes them for empty shards.
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    weights = [tensor for tensor in tensors if isinstance(tensor, RowwiseTensor)]
    formats = {(type(w), w.rows.kind, w.rows.axis, w.dtype) for w in weights}
    if len(weights) != len(tensors) or len(formats) != 1:
        raise inexact(op, "the tensors differ in format, dtype or the direction of their rows")
    first = weights[0]
    values, *scales = zip(*(weight.parts for weight in weights), strict=True)
    if _from_end(dim, first.ndim) != first.rows.axis:
        return _owning(first, [torch.cat(column, dim) for column in (values, *scales)])
    joined = torch.cat(values, dim)
    if not all(_same(column[0], part) for column in scales for part in column):
        raise inexact(op, "the rows being joined have different scales")
    return _owning(first, [joined, *first.parts[1:]])


@implements(aten.stack.default)
def _stack(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> RowwiseTensor:
    return _cat(op, [tensor.unsqueeze(dim) for tensor in tensors], dim)


# Writes


def _encoded_for(target: QuantizedWeight, floats: Tensor) -> list[Tensor]:
    if target.rows.shares_scales or not target.has_whole_rows:
        raise NotImplementedError(
            "Copying floats into part of each row of a quantized weight is not supported, because "
            "the scales depend on the other columns. Under row-wise tensor parallel, load the "
            "floats before quantize_, or load a quantized checkpoint with dcp.load."
        )
    floats = floats.to(target.dtype).expand(target.shape).reshape(target.codes.shape)
    floats = floats.movedim(target.rows.axis, -1)
    if not shards.is_finite(floats):
        raise ValueError("Cannot copy NaN or Inf into a quantized weight.")
    return [part.movedim(-1, target.rows.axis) for part in codec.encode(floats, target.rows.kind)]


def _parts_for(op: Any, target: QuantizedWeight, source: QuantizedWeight) -> list[Tensor]:
    if source.rows.kind != target.rows.kind:
        raise inexact(f"Copying {source.rows.kind} into {target.rows.kind}", "it would round again")
    if not target.flattened and not source.flattened:
        source = _expand(op, source, target.shape)  # type: ignore[assignment]
    layouts = [(w.shape, w.codes.shape, w.rows.axis) for w in (source, target)]
    if layouts[0] != layouts[1]:
        raise inexact(op, "the rows of the two tensors do not line up")
    rows = target.rows
    if rows.shares_scales and not rows.restoring and not _same(target.scales, source.scales):
        raise inexact(op, "new scales for these columns would change the rest of each row")
    return source.parts


@implements(aten.copy_.default)
def copy_(op: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy as a load means it: the target keeps its format, whatever the source's is."""
    if target.numel() == 0:
        return target
    if isinstance(target, QuantizedWeight) and isinstance(source, QuantizedWeight):
        parts = _parts_for(op, target, source)
    else:
        floats = source.floats() if isinstance(source, RowwiseTensor) else source
        if not isinstance(target, QuantizedWeight):
            plain = target.floats() if isinstance(target, MasterWeight) else target
            plain.copy_(floats, non_blocking)
            return target
        parts = _encoded_for(target, floats)
    for into, part in zip(target.parts, parts, strict=True):
        into.copy_(part, non_blocking)
    return target


@implements(aten.zero_.default)
def _zero(op: Any, weight: RowwiseTensor) -> RowwiseTensor:
    weight.parts[0].zero_()
    return weight


# Questions


@implements(aten.is_pinned.default)
def _is_pinned(op: Any, weight: RowwiseTensor, *args: Any, **kwargs: Any) -> bool:
    return all(op(part, *args, **kwargs) for part in weight.parts)


@implements(aten.record_stream.default)
def _record_stream(op: Any, weight: RowwiseTensor, stream: Any) -> None:
    for part in weight.parts:
        op(part, stream)


@implements(aten.is_same_size.default)
def _is_same_size(op: Any, first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape


@implements(aten.equal.default)
def _equal(op: Any, first: Tensor, second: Tensor) -> bool:
    first, second = (t.floats() if isinstance(t, RowwiseTensor) else t for t in (first, second))
    return torch.equal(first, second)


@implements(aten.dequantize.self)
def _dequantize(op: Any, weight: RowwiseTensor) -> Tensor:
    return weight.dequantize()
