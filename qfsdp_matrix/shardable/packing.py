"""Joins the tensors of a layer, or of several that are tied, in one parameter."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from . import disk, layout
from .find import Found


def pack(
    group: list[Found], dtype: torch.dtype, folder: Path | None
) -> tuple[layout.Layout, dict[int, layout.Form], Tensor]:
    """Gives the layout, each tensor's form by its id, and the bytes: in `folder`, if given."""
    values = [
        {f"{slot.part}.{slot.name}".lstrip("."): value for slot, value in layer.values().items()}
        for layer in group
    ]
    settings = [layer.settings() for layer in group]
    zeros: Callable[[int], Tensor]
    if folder is None:
        zeros = partial(torch.zeros, dtype=torch.uint8, device=group[0].codes().device)
    else:
        zeros = partial(disk.zeros, folder=folder)
    with torch.inference_mode(False), torch.no_grad():
        shared, forms, packed = layout.join(values, settings, dtype, zeros)
        return shared, forms, nn.Parameter(packed, requires_grad=False)
