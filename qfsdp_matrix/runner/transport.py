"""Tells a dtype that gloo cannot carry from a backend's fault. The float control cannot."""

import traceback

import torch
import torch.distributed as dist

from qfsdp_matrix.results.signatures import normalize
from qfsdp_matrix.runner.torch_private import lone_gloo_group, tree_leaves


def uncarried_dtype(error: BaseException) -> torch.dtype | None:
    """A dtype in the failed collective for which a plain tensor gets the very same error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = [f for f in frames if "torch/distributed/" in f.f_code.co_filename][-2:]
    if not (inside and dist.is_initialized() and dist.get_backend() == "gloo"):
        return None
    values = tree_leaves([dict(frame.f_locals) for frame in inside])
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    for dtype in sorted(dtypes - {torch.float32, torch.bfloat16, torch.uint8}, key=str):
        if normalize(str(error)) in _refusals(dtype):
            return dtype
    return None


def _refusals(dtype: torch.dtype) -> set[str]:
    group = lone_gloo_group()
    tensor = torch.empty(2, dtype=dtype)
    refusals = set()
    for collective in (
        lambda: group.broadcast(tensor, 0),
        lambda: group.allgather([[torch.empty_like(tensor)]], [tensor]),
        lambda: group.allreduce(tensor, dist.ReduceOp.AVG),
    ):
        try:
            collective().wait()
        except RuntimeError as refusal:
            refusals.add(normalize(str(refusal)))
    return refusals
