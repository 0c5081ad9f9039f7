"""The ops that sharding and resharding code applies to a weight. A new op is a new row."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Shard, distribute_tensor

Call = Callable[[Tensor, Tensor], Any]
"""Takes the weight `w`, and `v`, another weight of the same shape."""


@dataclass(frozen=True)
class Op:
    calls: dict[str, Call]
    """Each spelling, by the text that a message shows for it."""
    keeps: Literal["bits", "rounded", "zeros", "shape"] = "bits"
    """What the result shares with the same call's on the dequantized weight."""
    ranks: int = 1
    whole: bool = False
    """The result stands for all of a weight, so packed storage must keep the scales as they are."""
    overwrites: bool = False
    """It gives `w` the values of `v`."""


def _other_dtype(w: Tensor) -> torch.dtype:
    return torch.float16 if w.dtype == torch.bfloat16 else torch.bfloat16


def _half(w: Tensor) -> int:
    return w.shape[0] // 2


def _fewer_rows(w: Tensor) -> tuple[int, ...]:
    return (_half(w), *w.shape[1:])


def _regrouped(w: Tensor) -> tuple[int, ...]:
    """Experts stacked into one matrix, or a matrix dealt out to two experts."""
    return (-1, w.shape[-1]) if w.ndim == 3 else (2, _half(w), w.shape[-1])


def _save_load(w: Tensor, v: Tensor) -> Any:
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def _copy(w: Tensor, v: Tensor) -> Tensor:
    w.copy_(v)
    return w


def _distribute(w: Tensor, v: Tensor) -> Tensor:
    mesh = dist.init_device_mesh(w.device.type, (dist.get_world_size(),))
    return distribute_tensor(w, mesh, [Shard(0)]).full_tensor()


OPS = {
    "split": Op(
        {
            "torch.split(w, rows // 2)": lambda w, v: torch.split(w, _half(w)),
            "w.split(rows // 2)": lambda w, v: w.split(_half(w)),
        }
    ),
    "chunk": Op(
        {
            "torch.chunk(w, 2)": lambda w, v: torch.chunk(w, 2),
            "w.chunk(2)": lambda w, v: w.chunk(2),
        }
    ),
    "to": Op(
        {
            "w.to(device)": lambda w, v: w.to(w.device),
            "w.to('cpu')": lambda w, v: w.to("cpu"),
            "w.to(dtype)": lambda w, v: w.to(_other_dtype(w)),
            "w.to(device=, dtype=)": lambda w, v: w.to(device="cpu", dtype=_other_dtype(w)),
        },
        keeps="rounded",
        whole=True,
    ),
    "clone": Op(
        {"w.clone()": lambda w, v: w.clone(), "torch.clone(w)": lambda w, v: torch.clone(w)},
        whole=True,
    ),
    "detach": Op(
        {"w.detach()": lambda w, v: w.detach(), "torch.detach(w)": lambda w, v: torch.detach(w)},
        whole=True,
    ),
    "view": Op(
        {
            "w.view(w.shape)": lambda w, v: w.view(w.shape),
            "w.view(-1).view(w.shape)": lambda w, v: w.view(-1).view(w.shape),
        }
    ),
    "slice": Op(
        {
            "w[rows // 2:]": lambda w, v: w[_half(w) :],
            "w[..., columns // 2:]": lambda w, v: w[..., w.shape[-1] // 2 :],
        }
    ),
    "narrow": Op(
        {
            "w.narrow(0, half, half)": lambda w, v: w.narrow(0, _half(w), _half(w)),
            "torch.narrow(w, 0, 0, half)": lambda w, v: torch.narrow(w, 0, 0, _half(w)),
        }
    ),
    "as_strided": Op(
        {
            "w.as_strided(w.shape, w.stride())": lambda w, v: w.as_strided(w.shape, w.stride()),
            "torch.as_strided(w, ...)": lambda w, v: torch.as_strided(w, w.shape, w.stride()),
        }
    ),
    "new_zeros": Op({"w.new_zeros(fewer rows)": lambda w, v: w.new_zeros(_fewer_rows(w))}, "zeros"),
    "new_empty": Op({"w.new_empty(fewer rows)": lambda w, v: w.new_empty(_fewer_rows(w))}, "shape"),
    "copy_": Op({"w.copy_(v)": _copy}, whole=True, overwrites=True),
    "cat_dim0": Op({"torch.cat([w, v])": lambda w, v: torch.cat([w, v])}),
    # Two weights' row scales differ, so only a weight's own columns can be joined exactly.
    "cat_dim1": Op({"torch.cat([w, w], 1)": lambda w, v: torch.cat([w, w], 1)}),
    "transpose": Op(
        {
            "w.transpose(-2, -1)": lambda w, v: w.transpose(-2, -1),
            "torch.transpose(w, -2, -1)": lambda w, v: torch.transpose(w, -2, -1),
        }
    ),
    "reshape": Op(
        {
            "w.reshape(regrouped rows)": lambda w, v: w.reshape(_regrouped(w)),
            "torch.reshape(w, regrouped rows)": lambda w, v: torch.reshape(w, _regrouped(w)),
        }
    ),
    "unflatten": Op(
        {
            "w.unflatten(0, (2, half))": lambda w, v: w.unflatten(0, (2, _half(w))),
            "torch.unflatten(w, 0, (2, half))": lambda w, v: torch.unflatten(w, 0, (2, _half(w))),
        }
    ),
    "is_pinned": Op({"w.is_pinned()": lambda w, v: w.is_pinned()}),
    "deepcopy": Op({"copy.deepcopy(w)": lambda w, v: copy.deepcopy(w)}, whole=True),
    "save_load": Op({"torch.load(saved w, weights_only=True)": _save_load}, whole=True),
    "distribute": Op(
        {"distribute_tensor(w, Shard(0)).full_tensor()": _distribute}, ranks=2, whole=True
    ),
}

DISPATCH = "fsdp2_dispatch"
"""The cell that tries every op that this torch's FSDP2 is seen to dispatch."""
