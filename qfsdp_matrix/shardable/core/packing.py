"""Joins the tensors of a layer, or of several that are tied, in one parameter."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import files, layout
from .discovery import Found


class Packed(NamedTuple):
    layout: layout.Layout
    forms: dict[int, layout.Form]
    """Of each tensor, by its id."""
    parameter: Tensor


def pack(group: list[Found], dtype: torch.dtype, store: files.Store | None) -> Packed:
    """The bytes lie in `store`, if one is given."""
    values = [
        {f"{slot.part}.{slot.name}".lstrip("."): value for slot, value in layer.values().items()}
        for layer in group
    ]
    settings = [layer.settings() for layer in group]
    codes = group[0].codes()
    device = codes.device if store is None else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad():
        shared, forms, data = layout.join(values, settings, dtype, device)
        if store is not None:
            data = store.put(data, like=codes)
            files.trim_heap()
        return Packed(shared, forms, nn.Parameter(data.view(dtype), requires_grad=False))
