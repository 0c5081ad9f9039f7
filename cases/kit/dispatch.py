"""Records what this torch's FSDP2 and checkpoints ask of a weight, and asks it of a backend's.

A traceback shows a maintainer only the first op that their tensor lacks. No result is judged here:
a shard, or the flat view of one, need not make sense until FSDP2 has gathered it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from . import tensors, torch_private
from .models import WIDTH
from .ops import REAL_ROWS, saved_and_loaded
from .torch_private import tree_leaves, tree_map_only

_SHAPE = (REAL_ROWS, WIDTH)
_HOOKS = ("fsdp_pre_all_gather", "fsdp_post_all_gather")


class Recorder(Tensor):
    """A float weight that supports every op, and notes each call."""

    calls: ClassVar[list[tuple[Any, Any, Any, Any]]] = []
    floats: Tensor
    __torch_function__ = torch_private.disabled_torch_function

    def __new__(cls, floats: Tensor) -> "Recorder":
        self: Recorder = torch_private.wrapper_like(cls, floats)
        self.floats = floats
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(cls, lambda t: t.floats, (args, kwargs or {}))
        result = tree_map_only(Tensor, cls, op(*plain_args, **plain_kwargs))
        cls.calls.append((op, args, kwargs or {}, result))
        return result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["floats"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "Recorder":
        return Recorder(parts["floats"])

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        return (self.floats,), None

    def fsdp_post_all_gather(self, outputs: tuple[Tensor], *_: Any, out: Any = None) -> Any:
        return None if out is not None else (Recorder(outputs[0]), outputs)


class _Holder(nn.Module):
    """Never computes with its weight, so that only FSDP's own calls are recorded."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * 2


def _record(device: torch.device, folder: Path) -> list[tuple[Any, Any, Any, Any]]:
    model, whole = (_Holder(Recorder(torch.zeros(_SHAPE, device=device))) for _ in range(2))
    Recorder.calls = []
    fully_shard(model, mesh=init_device_mesh(device.type, (torch.distributed.get_world_size(),)))
    for _ in range(2):
        model(torch.ones(1, device=device, requires_grad=True)).backward()
    model.load_state_dict(model.state_dict())
    model.state_dict()["weight"].full_tensor()
    # Each way round, as between two world sizes: the loader cuts the target, or what it has read.
    with torch.serialization.safe_globals([Recorder]):
        for name, saved, loaded in (("shards", model, whole), ("whole", whole, model)):
            writer = dcp.FileSystemWriter(folder / name, sync_files=False)
            dcp.save(saved.state_dict(), storage_writer=writer)
            dcp.load(loaded.state_dict(), checkpoint_id=folder / name)
    return Recorder.calls


def _besides_ops(weight: Tensor) -> dict[str, bool]:
    """What else is needed, and whether the weight has it."""
    try:
        saved_and_loaded(weight.detach())
    except Exception:
        loads = False
    else:
        loads = True
    # Without the hooks, FSDP2 gathers a plain tensor of the weight's shape and dtype.
    hooks = {name: hasattr(weight, name) for name in _HOOKS if tensors.is_wrapper(weight)}
    return hooks | {"is_contiguous()": weight.is_contiguous(), "add_safe_globals": loads}


def replay(
    make: Callable[[tuple[int, ...]], Tensor], device: torch.device, folder: Path
) -> tuple[list[str], list[str]]:
    """All that is needed, and all of it that the weights from `make` lack."""
    twins: dict[int, Tensor] = {}

    def twin(recorder: Recorder) -> Tensor:
        # Where the call that should have made it failed, a new weight stands in.
        if id(recorder) not in twins:
            twins[id(recorder)] = make(tuple(recorder.shape))
        return twins[id(recorder)]

    has = _besides_ops(make(_SHAPE))
    for op, args, kwargs, result in _record(device, folder):
        has.setdefault(str(op), True)
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Recorder)]
        if any(t.ndim != 2 and id(t) not in twins for t in inputs):
            continue
        theirs = tree_map_only(Recorder, twin, (args, kwargs))
        try:
            with torch.no_grad():
                replayed = tree_leaves(op(*theirs[0], **theirs[1]))
        except Exception:
            has[str(op)] = False
        else:
            twins |= dict(zip(map(id, tree_leaves(result)), replayed, strict=False))
    return sorted(has), sorted(name for name in has if not has[name])
