"""Ops that compute with a weight. `F.linear` and `matmul` arrive here as `mm`, `addmm` or `bmm`."""

from typing import Any

import torch
from torch import Tensor

from . import kernels
from .layout import require_rows
from .tensor import RowwiseTensor, implements, inexact

aten = torch.ops.aten


@implements(aten.mm.default)
def _mm(op: Any, left: Tensor, right: Tensor) -> Tensor:
    if isinstance(left, RowwiseTensor) and isinstance(right, RowwiseTensor):
        raise inexact(op, "one of the two factors must be a plain tensor")
    if left.ndim != 2 or right.ndim != 2 or left.size(1) != right.size(0):
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} do not multiply")
    if left.dtype != right.dtype:
        raise RuntimeError(f"Both factors need one dtype, but got {left.dtype} and {right.dtype}")
    if not isinstance(right, RowwiseTensor):
        return _mm(op, right.t(), left.t()).t().contiguous()
    require_rows(op, right)
    weight = right.quantized()
    if weight.rows.axis == -2:
        result: Tensor = kernels.linear(left, weight.codes.t(), weight.scales.t(), weight.rows.kind)
    else:
        result = kernels.linear_transposed(left, weight.codes, weight.scales, weight.rows.kind)
    return result


@implements(aten.bmm.default)
def _bmm(op: Any, left: Tensor, right: Tensor) -> Tensor:
    if left.ndim != 3 or right.ndim != 3 or left.size(0) != right.size(0):
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} do not multiply")
    shape = left.size(0), left.size(1), right.size(2)
    if left.size(0) == 0:
        return torch.empty(shape, dtype=left.dtype, device=left.device)
    if isinstance(right, RowwiseTensor) and right.stride(0) == 0:
        # matmul repeats a 2-D weight like this when its input is not contiguous.
        return _mm(op, left.flatten(0, 1), right[0]).view(shape)
    return torch.stack([_mm(op, left[i], right[i]) for i in range(left.size(0))])


@implements(aten.mv.default)
def _mv(op: Any, matrix: Tensor, vector: Tensor) -> Tensor:
    return _mm(op, matrix, vector.unsqueeze(1)).squeeze(1)


@implements(aten.addmm.default, aten.baddbmm.default)
def _add_product(
    op: Any, bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    if isinstance(bias, RowwiseTensor):
        raise inexact(op, "it cannot be the term that is added")
    product = (_mm if op is aten.addmm.default else _bmm)(op, left, right)
    if alpha != 1:
        product = product * alpha
    return product if beta == 0 else product.add_(bias, alpha=beta)


@implements(aten.embedding.default)
def _embedding(op: Any, weight: RowwiseTensor, indices: Tensor, *backward_options: Any) -> Tensor:
    """The lookup of an embedding that is tied to a quantized head."""
    require_rows(op, weight)
    if weight.rows.axis != -1:
        raise inexact(op, "it is transposed")
    parts = [op(part, indices) for part in weight.parts]
    return type(weight)(parts, weight.rows.copied(), weight.dtype).quantized().floats()
