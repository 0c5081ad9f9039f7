"""What the ranks must agree on when a weight is spread over them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from . import codec, torch_private


def wrong_shard_dim(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"FSDP2 sharding on a dimension other than 0 is not supported for quantized weights "
        f"({name}). Return None or Shard(0) from shard_placement_fn for them."
    )


def pad_rows(shard: Tensor, count: int) -> Tensor:
    """`shard` with zeros after it, up to `count` entries in dimension 0."""
    if shard.size(0) == count:
        return shard.contiguous()
    return torch.cat([shard, shard.new_zeros(count - shard.size(0), *shard.shape[1:])])


def _largest_over(values: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
    # An offloaded shard is on the CPU, and NCCL cannot reach it there.
    shared = values.to(mesh.device_type)
    for mesh_dim in mesh_dims:
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=mesh.get_group(mesh_dim))
    return shared.to(values.device)


def whole_row_peaks(local: Tensor, weight: Tensor) -> Tensor:
    """The peak of each row of `local`, counting the columns of `weight` on other ranks."""
    if not isinstance(weight, DTensor):
        return codec.row_peaks(local)
    last = weight.ndim - 1
    mesh_dims = [i for i, p in enumerate(weight.placements) if getattr(p, "dim", None) == last]
    if not mesh_dims or local.shape[:-1].numel() == 0:
        return codec.row_peaks(local)
    if local.is_meta or local.size(-1) == 0:
        # Nothing to offer, but the other ranks may have, and they wait for this one.
        peaks = torch.zeros(*local.shape[:-1], 1, device=weight.device_mesh.device_type)
    else:
        peaks = codec.row_peaks(local)
    return _largest_over(peaks, weight.device_mesh, mesh_dims).to(local.device)


def is_finite(values: Tensor) -> bool:
    """Whether all of a plain tensor is finite in float32, without a temporary of its size."""
    if values.is_meta or values.numel() == 0:
        return True
    return bool(codec.row_peaks(values).isfinite().all())


def not_finite(weights: dict[str, Tensor]) -> list[str]:
    """The names of the weights with a NaN or Inf on any rank, so that all ranks refuse together."""
    found = {n: not is_finite(torch_private.local_tensor(w).detach()) for n, w in weights.items()}
    by_mesh: dict[DeviceMesh, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        if isinstance(weight, DTensor) and weight.device_mesh.get_coordinate() is not None:
            by_mesh[weight.device_mesh].append(name)
    for mesh, names in by_mesh.items():
        flags = torch.tensor([found[name] for name in names], dtype=torch.int32, device="cpu")
        found.update(zip(names, _largest_over(flags, mesh, range(mesh.ndim)).tolist(), strict=True))
    return [name for name, bad in found.items() if bad]
