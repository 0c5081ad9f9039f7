"""Records what this torch's FSDP2 dispatches to a weight, and tries all of it on a backend's.

A traceback shows a maintainer only the first op that their tensor lacks.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from . import torch_private
from .models import HIDDEN, WIDTH
from .torch_private import tree_leaves, tree_map_only
from .verdict import Verdict, distance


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


def record(device: torch.device) -> list[tuple[Any, Any, Any, Any]]:
    model = _Holder(Recorder(torch.zeros(HIDDEN, WIDTH, device=device)))
    Recorder.calls = []
    fully_shard(model, mesh=init_device_mesh(device.type, (torch.distributed.get_world_size(),)))
    for _ in range(2):
        model(torch.ones(1, device=device, requires_grad=True)).backward()
    model.load_state_dict(model.state_dict())
    return Recorder.calls


def try_fsdp2_ops(
    make: Callable[[tuple[int, ...], int], Tensor],
    values: Callable[[Tensor], Tensor | None],
    device: torch.device,
    verdict: Verdict,
) -> None:
    """Replay each call on the backend's tensors, and on plain ones that hold their values."""
    twins: dict[int, Tensor] = {}
    mirrors: dict[int, Tensor | None] = {}

    def twin(recorder: Recorder) -> Tensor:
        # Where the call that should have made it failed, a new weight stands in.
        if id(recorder) not in twins:
            made = twins[id(recorder)] = make(tuple(recorder.shape), len(twins))
            mirrors[id(recorder)] = values(made)
        return twins[id(recorder)]

    def mirror(recorder: Recorder) -> Tensor | None:
        return mirrors[id(recorder)]

    calls = record(device)
    missing = set()
    for op, args, kwargs, result in calls:
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Recorder)]
        if any(t.ndim != 2 and id(t) not in twins for t in inputs):
            continue
        theirs = tree_map_only(Recorder, twin, (args, kwargs))
        try:
            with torch.no_grad():
                replayed = tree_leaves(op(*theirs[0], **theirs[1]))
        except Exception:
            missing.add(str(op))
            continue
        recorded = [id(leaf) for leaf in tree_leaves(result)]
        twins |= dict(zip(recorded, replayed, strict=False))
        mirrors |= {key: None for key in recorded if key not in mirrors}
        if any(mirror(t) is None for t in inputs):
            verdict.untested("the adapter has no `dequantize` for this weight to compare with")
            continue
        plain = tree_map_only(Recorder, mirror, (args, kwargs))
        mirrors |= dict(zip(recorded, tree_leaves(op(*plain[0], **plain[1])), strict=True))
        if len(replayed) != len(recorded):
            verdict.wrong("an op gives another shape", f"{op} gives {len(replayed)} pieces")
        # Every tensor so far, since a write into a view must reach its base.
        for key in twins if torch_private.writes(op) else twins.keys() & recorded:
            _compare_replayed(op, twins[key], mirrors[key], values, verdict)
    needed = sorted({str(call[0]) for call in calls})
    verdict.metrics |= {"needed": needed, "missing": sorted(missing)}
    if missing:
        verdict.error(
            f"the weight fails on ops that FSDP2 dispatches: {', '.join(sorted(missing))}"
        )


def _compare_replayed(
    op: Any,
    made: Any,
    wanted: Tensor | None,
    values: Callable[[Tensor], Tensor | None],
    verdict: Verdict,
) -> None:
    if not (isinstance(made, Tensor) and isinstance(wanted, Tensor)):
        return
    try:
        got = values(made)
    except Exception:  # some shards can be read only once they are gathered
        got = None
    if got is None:
        verdict.untested(f"what {op} gives cannot be dequantized, to compare it")
    elif got.shape != wanted.shape:
        detail = f"{op} gives {list(got.shape)}, not {list(wanted.shape)}"
        verdict.wrong("an op gives another shape", detail)
    elif "empty" in str(op):
        wanted.copy_(got)
    elif not torch.equal(got.double(), wanted.double()):
        detail = f"after {op}, a tensor is off by {distance(got, wanted):.2g} (relative L2)"
        verdict.wrong("an op changes the values", detail)
