"""A model under observation. The checks drive the reference and the sharded model alike."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.tensor import DTensor, distribute_tensor

from . import tensors
from .data import Data
from .library import Library
from .torch_private import clean_name, tree_leaves

CALIBRATION_BATCHES = 2


def free_root(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 leaves its root unit gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def ties(parameters: Mapping[str, Tensor]) -> list[list[str]]:
    """The groups of names that share one parameter."""
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        groups[id(parameter)].append(name)
    return [names for names in groups.values() if len(names) > 1]


@dataclass
class Subject:
    model: nn.Module
    library: Library
    data: Data
    sources: Sequence[int]
    """The ranks whose batches this model runs: one when sharded, and all for the reference."""
    dtype: torch.dtype
    """Of its inputs."""
    cast: Mapping[str, torch.Size] = field(default_factory=dict)
    """For mixed precision without FSDP: the float model's parameters, cast in each forward."""

    def input(self, source: int, index: object) -> Tensor:
        batch = self.data.batch(source, index)
        return batch.to(self.dtype) if batch.is_floating_point() else batch

    def call(self, batch: Tensor) -> Tensor:
        output = self._forward(self.model, batch)
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                return leaf
        raise TypeError(f"the model returned a {type(output).__name__} with no float tensor")

    def output(self, source: int, index: object) -> Tensor:
        return self.call(self.input(source, index)).detach().to("cpu", copy=True)

    def calibrate(self, model: nn.Module) -> None:
        with torch.no_grad():
            for source in self.sources:
                for index in range(CALIBRATION_BATCHES):
                    batch = self.input(source, ("calibration", index))
                    # Odd ranks see no outliers. A calibration that ignores its peers then cannot
                    # agree with them by luck.
                    quiet = source % 2 and batch.is_floating_point()
                    self._forward(model, batch.tanh() if quiet else batch)
        free_root(model)

    def backward(self, index: object) -> dict[int, Tensor | None]:
        """Leave the sources' mean gradient on the parameters, and return each input's."""
        self.model.zero_grad()
        inputs = {}
        for source in self.sources:
            batch = self.input(source, index)
            output = self.call(batch.requires_grad_(batch.is_floating_point()))
            output.backward(self.data.output_gradient(source, index, output))
            inputs[source] = None if batch.grad is None else batch.grad.cpu()
        if len(self.sources) > 1:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(len(self.sources))
        return inputs

    def parameters(self) -> dict[str, nn.Parameter]:
        """By their names in the float model, with each name of a tied one."""
        named = self.model.named_parameters(remove_duplicate=False)
        return {clean_name(name): parameter for name, parameter in named}

    def structure(self) -> tuple[list[str], list[list[str]]]:
        """The trainable parameters' names, and the ties."""
        with self._summoned():
            parameters = self.parameters()
            return sorted(n for n, p in parameters.items() if p.requires_grad), ties(parameters)

    def weights(self) -> dict[str, Tensor]:
        """The whole values of the trainable parameters."""
        with self._summoned():
            return {n: self._whole(p) for n, p in self.parameters().items() if p.requires_grad}

    def gradients(self) -> dict[str, Tensor]:
        """The whole gradients."""
        if isinstance(self.model, FSDP1):
            return self._fsdp1_gradients()
        return {n: self._whole(p.grad) for n, p in self.parameters().items() if p.grad is not None}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        with self._summoned(writeback=True), torch.no_grad():
            for name, parameter in self.parameters().items():
                if not parameter.requires_grad or name not in weights:
                    continue
                value = weights[name].to(self.data.device)
                if value.shape != parameter.shape:
                    continue  # the comparison of the update reports it
                if isinstance(parameter, DTensor):
                    mesh, placements = parameter.device_mesh, parameter.placements
                    value = distribute_tensor(
                        value, mesh, placements, src_data_rank=None
                    ).to_local()
                target = tensors.master(parameter)
                (tensors.local(parameter) if target is None else target).copy_(value)

    def _forward(self, model: nn.Module, batch: Tensor) -> Any:
        if not self.cast:
            return model(batch)
        # Packed bytes are no numbers, whatever their dtype. Casting them is the fault sought.
        low = {
            name: p.to(self.dtype)
            for name, p in model.named_parameters()
            if p.is_floating_point() and p.itemsize > 1 and p.shape == self.cast.get(name)
        }
        return torch.func.functional_call(model, low, (batch,))

    def _summoned(self, writeback: bool = False) -> AbstractContextManager[Any]:
        if isinstance(self.model, FSDP1):
            return FSDP1.summon_full_params(self.model, writeback=writeback)
        return nullcontext()

    def _fsdp1_gradients(self) -> dict[str, Tensor]:
        """Put the gradients in the weights' place, and gather those.

        FSDP1's own `with_grads` refuses flat parameters, and aborts on a bfloat16 model when one
        rank's part of a unit has no gradient.
        """
        trainable = {name: p for name, p in self.parameters().items() if p.requires_grad}
        saved = [(p.detach(), p.detach().clone(), p.grad) for p in trainable.values()]
        for weight, _, gradient in saved:
            weight.zero_() if gradient is None else weight.copy_(gradient.view_as(weight))
        absent: list[set[str]] = [set()] * dist.get_world_size()
        dist.all_gather_object(absent, {name for name, p in trainable.items() if p.grad is None})
        gradients = self.weights()
        for weight, value, _ in saved:
            weight.copy_(value)
        return {n: g for n, g in gradients.items() if not all(n in names for names in absent)}

    def _whole(self, tensor: Tensor) -> Tensor:
        """Gathers plain values, so that reading a weight needs no collective of its class."""
        part = tensors.master(tensor)
        if part is None:
            part = tensors.values(tensors.local(tensor), self.library)
        if part is None:
            part = torch.empty(tensors.local(tensor).shape).copy_(tensors.local(tensor).detach())
        if isinstance(tensor, DTensor):
            part = DTensor.from_local(
                part.to(self.data.device).contiguous(),
                tensor.device_mesh,
                tensor.placements,
                shape=tensor.shape,
                stride=tensor.stride(),
            ).full_tensor()
        return part.to("cpu", copy=True)
