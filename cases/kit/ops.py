"""The ops that sharding and resharding code applies to a weight. A new op is a new row."""

import copy  # noqa: F401 (a call uses it)
import io
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Shard, distribute_tensor

from .models import HIDDEN

REAL_ROWS = 512
"""DTensor compares sizes with `is`, so only above 256 does it narrow a weight, as for real ones."""


@dataclass(frozen=True)
class Op:
    calls: list[str]
    """Its spellings, as expressions of the weight `w`, and of `v`, another of the same shape.

    Cells evaluate them among this module's names. Messages and scripts print them.
    """
    keeps: Literal["bits", "rounded", "zeros", "shape"] = "bits"
    """What the result shares with the same call's on the dequantized weight."""
    needed_by: str = ""
    """The part of FSDP2 that depends on it. Other ops serve only code that rearranges weights."""
    ranks: int = 1
    rows: int = HIDDEN
    whole: bool = False
    """The result stands for all of a weight, so packed storage must keep the scales as they are."""
    overwrites: bool = False
    """It gives `w` the values of `v`."""
    version: int = 1


def evaluate(call: str, w: Tensor, v: Tensor) -> Any:
    return eval(call, globals(), {"w": w, "v": v})


def half(w: Tensor, dim: int = 0) -> int:
    return w.shape[dim] // 2


def other_dtype(w: Tensor) -> torch.dtype:
    return torch.float16 if w.dtype == torch.bfloat16 else torch.bfloat16


def regrouped(w: Tensor) -> tuple[int, ...]:
    """Experts stacked into one matrix, or a matrix dealt out to two experts."""
    return (-1, w.shape[-1]) if w.ndim == 3 else (2, half(w), w.shape[-1])


def copied_into(w: Tensor, v: Tensor) -> Tensor:
    w.copy_(v)
    return w


def saved_and_loaded(w: Tensor) -> Any:
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def distributed(w: Tensor) -> Any:
    mesh = dist.init_device_mesh(w.device.type, (dist.get_world_size(),))
    return distribute_tensor(w, mesh, [Shard(0)])


_SHARDING, _GATHERING, _SAVING = "fully_shard", "the all-gather", "checkpoints"
OPS = {
    "split": Op(["torch.split(w, half(w))", "w.split(half(w))"], needed_by=_SHARDING),
    "chunk": Op(["torch.chunk(w, 2)", "w.chunk(2)"], needed_by=_SHARDING),
    "to": Op(
        [
            "w.to(w.device)",
            'w.to("cpu")',
            "w.to(other_dtype(w))",
            'w.to(device="cpu", dtype=other_dtype(w))',
        ],
        keeps="rounded",
        needed_by="CPU offload",
        whole=True,
    ),
    "clone": Op(["w.clone()", "torch.clone(w)"], needed_by=_SAVING, whole=True),
    "detach": Op(["w.detach()", "torch.detach(w)"], needed_by=_SHARDING, whole=True),
    "view": Op(["w.view(w.shape)", "w.view(-1).view(w.shape)"], needed_by=_SHARDING),
    "slice": Op(["w[half(w) :]", "w[..., half(w, -1) :]"], needed_by=_SHARDING),
    "narrow": Op(
        ["w.narrow(0, half(w), half(w))", "torch.narrow(w, 0, 0, half(w))"], needed_by=_SHARDING
    ),
    "as_strided": Op(
        ["w.as_strided(w.shape, w.stride())", "torch.as_strided(w, w.shape, w.stride())"],
        needed_by=_GATHERING,
    ),
    "new_zeros": Op(["w.new_zeros((half(w), *w.shape[1:]))"], "zeros", needed_by=_SHARDING),
    "new_empty": Op(["w.new_empty((half(w), *w.shape[1:]))"], "shape", needed_by="empty shards"),
    "copy_": Op(["copied_into(w, v)"], needed_by=_SHARDING, whole=True, overwrites=True),
    "cat_dim0": Op(["torch.cat([w, v])"]),
    # Two weights' row scales differ, so only a weight's own columns can be joined exactly.
    "cat_dim1": Op(["torch.cat([w, w], 1)"]),
    "transpose": Op(["w.transpose(-2, -1)", "torch.transpose(w, -2, -1)"]),
    "reshape": Op(["w.reshape(regrouped(w))", "torch.reshape(w, regrouped(w))"]),
    "unflatten": Op(["w.unflatten(0, (2, half(w)))", "torch.unflatten(w, 0, (2, half(w)))"]),
    "is_pinned": Op(["w.is_pinned()"], needed_by="CPU offload"),
    "deepcopy": Op(["copy.deepcopy(w)"], whole=True),
    "save_load": Op(["saved_and_loaded(w)"], needed_by=_SAVING, whole=True),
    "distribute": Op(
        [
            "distributed(w).full_tensor()",
            "distributed(w.requires_grad_(w.is_floating_point())).detach().full_tensor()",
        ],
        needed_by="full state dicts",
        ranks=2,
        rows=REAL_ROWS,
        whole=True,
        version=2,
    ),
}

DISPATCH = "fsdp2_dispatch"
"""The cell that tries every op that this torch's FSDP2 is seen to dispatch."""
