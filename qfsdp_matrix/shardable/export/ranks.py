"""How the ranks pass values and errors to one another. All of it also works with no group."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

T = TypeVar("T")

# The other ranks raise these as they are, and anything else as a RuntimeError.
_KEPT_ERRORS = (NotImplementedError, ValueError, TypeError, OSError)


def is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def own_accelerator() -> torch.device | None:
    """This rank's GPU, which is not the current one until somebody has made it so."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not torch.accelerator.is_available():
        return None
    index = torch.accelerator.current_device_index()
    if index == 0:
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return torch.device(kind.type, index)


class Ranks:
    """Every collective here names its device, since FSDP1 does not need a current one."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.device = torch.device("cpu")
        if dist.is_initialized() and "cpu:" not in dist.get_backend_config():
            known = None if model is None else _accelerator_of(model)
            self.device = known or own_accelerator() or self.device

    def share(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if dist.is_initialized():
            dist.broadcast_object_list(box, src=source, device=self.device)
        return box[0]

    def broadcast(
        self, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """Rank 0's tensor."""
        if tensor is not None and not dist.is_initialized():
            return tensor
        whole = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor is not None:
            whole.copy_(tensor)
        if whole.numel():
            dist.broadcast(whole.view(-1).view(torch.uint8), src=0)  # gloo lacks some dtypes
        return whole

    def each(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work`, which has no collective. If it fails on any rank, fail on all of them."""
        try:
            result = work(*arguments)
        except Exception as error:
            self._first_failure(error)
            raise
        if failure := self._first_failure(None):
            raise failure
        return result

    def all_say(self, yes: bool, groups: Sequence[Any]) -> bool:
        """Whether every rank of these groups, which are a mesh's dimensions, says yes."""
        answer = torch.tensor([int(yes)], device=self.device)
        for group in groups if dist.is_initialized() else ():
            dist.all_reduce(answer, dist.ReduceOp.MIN, group)
        return bool(answer)

    def on_rank_0(self, work: Callable[..., T], *arguments: Any) -> T | None:
        return self.each(lambda: work(*arguments) if is_rank_0() else None)

    def _first_failure(self, error: Exception | None) -> Exception | None:
        if not dist.is_initialized():
            return error
        nobody = dist.get_world_size()
        first = torch.tensor([nobody if error is None else dist.get_rank()])
        first = first.to(self.device)
        dist.all_reduce(first, dist.ReduceOp.MIN)
        if (rank := int(first)) == nobody:
            return None
        kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), RuntimeError)
        failure: Exception = self.share(kind(f"On rank {rank}: {error}"), rank)
        return failure


def _accelerator_of(model: nn.Module) -> torch.device | None:
    units: list[Any] = FullyShardedDataParallel.fsdp_modules(model)
    devices: list[torch.device] = [unit.compute_device for unit in units]
    devices += [parameter.device for parameter in model.parameters()]
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)
