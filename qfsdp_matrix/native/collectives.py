"""The collectives behind `distribute_tensor`, `full_tensor` and loading from rank 0.

Each finishes before it returns, because one handle cannot stand for several transfers. None of
them runs in a training step: FSDP2's all-gather goes through `fsdp_pre_all_gather`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import torch_private
from .layout import copy_, require_rows
from .tensor import QuantizedWeight, RowwiseTensor, implements, inexact


@implements(torch_private.SCATTER)
def _scatter(
    op: Any,
    outputs: Sequence[RowwiseTensor],
    inputs: Sequence[Sequence[RowwiseTensor]],
    boxed_group: Any,
    root: int,
    *_: Any,
    **__: Any,
) -> tuple[Sequence[Tensor], Any]:
    group = torch_private.unbox_group(boxed_group)
    (output,) = outputs
    if any(type(piece) is not type(output) for pieces in inputs for piece in pieces):
        raise inexact(op, "the output and all the pieces must be quantized alike")
    for index, part in enumerate(output.parts):
        pieces = [piece.parts[index].contiguous() for piece in inputs[0]] if inputs else None
        received = part.contiguous()
        dist.scatter(received, pieces, group=group, group_src=root)
        part.copy_(received)
    return outputs, torch_private.finished_work()


@implements(torch_private.BROADCAST)
def _broadcast(
    op: Any, weights: Sequence[RowwiseTensor], boxed_group: Any, root: int, *_: Any, **__: Any
) -> tuple[Sequence[Tensor], Any]:
    """Send floats, which whole rows survive bit for bit (see `codec.scales_for`).

    With `broadcast_from_rank0=True`, torch has the other ranks receive into a plain float tensor.
    Sending them codes would fill it with garbage, and gloo would not notice the size.
    """
    group = torch_private.unbox_group(boxed_group)
    for weight in weights:
        if isinstance(weight, QuantizedWeight) and not weight.has_whole_rows:
            raise inexact(op, "the scales cannot be recovered from part of each row")
        floats = weight.floats().contiguous()
        dist.broadcast(floats, group=group, group_src=root)
        if group.rank() != root:
            copy_(op, weight, floats)
    return weights, torch_private.finished_work()


@implements(torch_private.ALL_GATHER)
def _all_gather(op: Any, weight: RowwiseTensor, *group: Any) -> RowwiseTensor:
    require_rows(op, weight)
    if weight.ndim + weight.rows.axis == 0:
        raise inexact(op, "its rows run along the gathered dimension (transpose it back first)")
    parts = [torch_private.WAIT(op(part.contiguous(), *group)) for part in weight.parts]
    return type(weight)(parts, weight.rows.copied(), weight.dtype)


@implements(torch_private.WAIT, torch_private.DEFER_WAIT)
def _wait(op: Any, weight: RowwiseTensor) -> Tensor:
    return torch.ops.aten.alias.default(weight)  # type: ignore[no-any-return]
