"""The arithmetic that peft does on a frozen weight, to merge an adapter into it and for DoRA.

It is no more than peft needs. Any other op still raises, rather than dequantize unnoticed.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .layout import copy_
from .tensor import MasterWeight, QuantizedWeight, RowwiseTensor, implements, inexact

aten = torch.ops.aten


def _is_update(weight: object, delta: object) -> bool:
    return (
        isinstance(weight, QuantizedWeight)
        and isinstance(delta, Tensor)
        and not isinstance(delta, RowwiseTensor)
        and delta.shape == weight.shape
    )


def _as_usual(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What any op without a handler does: act on master values, or refuse a frozen weight."""
    return MasterWeight.other_op(op, args, kwargs)


@implements(aten.add.Tensor)
def _add(op: Any, weight: Any, delta: Any, **options: Any) -> Any:
    if not _is_update(weight, delta):
        return _as_usual(op, weight, delta, **options)
    return op(weight.floats(), delta, **options)


@implements(aten.add_.Tensor)
def _merge(op: Any, weight: Any, delta: Any, alpha: float = 1) -> Any:
    # An optimizer's step arrives here too, and rounding would swallow it without a word.
    if not _is_update(weight, delta) or weight.requires_grad or alpha != 1:
        return _as_usual(op, weight, delta, alpha=alpha)
    warnings.warn(
        "Merging into a quantized weight rounds it again, which loses changes of less than half a "
        "step. For an exact merge, merge the adapter into the dequantized model.",
        stacklevel=1,  # so that it shows once, and not for each place that merges
    )
    return copy_(op, weight, weight.floats() + delta)


@implements(aten.sub_.Tensor)
def _unmerge(op: Any, weight: Any, delta: Any, **options: Any) -> Any:
    if not _is_update(weight, delta):
        return _as_usual(op, weight, delta, **options)
    raise inexact(
        "Subtracting in place, as unmerging an adapter does,",
        "a merge rounds, so only loading the base model again can undo it",
    )


@implements(aten.abs.default, aten.eq.Tensor)
def _parts_of_isfinite(op: Any, *args: Any) -> Any:
    """`safe_merge=True` calls `isfinite`, which torch breaks into these before it gets here."""
    return op(*(arg.floats() if isinstance(arg, RowwiseTensor) else arg for arg in args))
