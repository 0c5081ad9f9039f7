"""Reads and writes a model's whole weights and gradients, however it is sharded."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.tensor import DTensor, distribute_tensor

from . import tensors
from .subjects import Subject


def structure(subject: Subject) -> tuple[list[str], list[list[str]]]:
    """The trainable parameters' names, and the groups of names that share one parameter."""
    with _summoned(subject):
        parameters, groups = subject.parameters(), defaultdict(list)
        for name, parameter in parameters.items():
            groups[id(parameter)].append(name)
        ties = [names for names in groups.values() if len(names) > 1]
        return sorted(n for n, p in parameters.items() if p.requires_grad), ties


def read(subject: Subject) -> dict[str, Tensor]:
    """The whole values of the trainable parameters."""
    with _summoned(subject):
        return {n: _whole(subject, p) for n, p in subject.parameters().items() if p.requires_grad}


def write(subject: Subject, weights: Mapping[str, Tensor]) -> None:
    with _summoned(subject, writeback=True), torch.no_grad():
        for name, parameter in subject.parameters().items():
            if not parameter.requires_grad or name not in weights:
                continue
            value = weights[name].to(subject.setup.process.device)
            if value.shape != parameter.shape:
                continue  # the comparison of the update reports it
            if isinstance(parameter, DTensor):
                mesh, placements = parameter.device_mesh, parameter.placements
                value = distribute_tensor(value, mesh, placements, src_data_rank=None).to_local()
            target = tensors.master(parameter)
            (tensors.local(parameter) if target is None else target).copy_(value)


def misfits(subject: Subject) -> list[str]:
    """Under FSDP1, the parameters whose gradient has another size than they have, on any rank."""
    if not isinstance(subject.model, FSDP1):
        return []
    named = subject.parameters().items()
    ours = {n for n, p in named if p.grad is not None and p.grad.numel() != p.detach().numel()}
    return sorted(set().union(*_everyones(ours)))


def gradients(subject: Subject) -> dict[str, Tensor]:
    """The whole gradients. There must be no `misfits`."""
    named = subject.parameters().items()
    if not isinstance(subject.model, FSDP1):
        return {n: _whole(subject, p.grad) for n, p in named if p.grad is not None}
    # FSDP1's own `with_grads` refuses flat parameters, and aborts on a bfloat16 model when one
    # rank's part of a unit has no gradient. So put the gradients in the weights' place.
    trainable = {name: p for name, p in named if p.requires_grad}
    saved = [(p.detach(), p.detach().clone(), p.grad) for p in trainable.values()]
    for weight, _, gradient in saved:
        weight.zero_() if gradient is None else weight.copy_(gradient.view_as(weight))
    absent = _everyones({name for name, p in trainable.items() if p.grad is None})
    whole = read(subject)
    for weight, value, _ in saved:
        weight.copy_(value)
    return {n: g for n, g in whole.items() if not all(n in names for names in absent)}


def _everyones(names: set[str]) -> list[set[str]]:
    gathered = [names] * dist.get_world_size()
    dist.all_gather_object(gathered, names)
    return gathered


def _summoned(subject: Subject, writeback: bool = False) -> AbstractContextManager[Any]:
    if isinstance(subject.model, FSDP1):
        return FSDP1.summon_full_params(subject.model, writeback=writeback)
    return nullcontext()


def _whole(subject: Subject, tensor: Tensor) -> Tensor:
    """Gathers plain values, so that reading a weight needs no collective of its class."""
    local = tensors.local(tensor)
    part = tensors.master(local)
    if part is None:
        part = tensors.values(local, subject.setup.adapter.dequantize)
    if part is None:
        part = torch.empty(local.shape, dtype=local.dtype).copy_(local.detach())
    if isinstance(tensor, DTensor):
        part = DTensor.from_local(
            part.to(subject.setup.process.device).contiguous(),
            tensor.device_mesh,
            tensor.placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        ).full_tensor()
    return part.to("cpu", copy=True)
