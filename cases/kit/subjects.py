"""A model under observation. The checks drive the reference and the sharded model alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from . import data
from .drivers import Driver
from .torch_private import awaited, clean_name, tree_leaves, tree_map_only

if TYPE_CHECKING:
    from .setups import Setup

CALIBRATION_BATCHES = 2


def free_root(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 leaves its root unit gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def call_as_policy_does(model: nn.Module, inputs: Any, dtype: torch.dtype, shapes: Any) -> Any:
    """Imitates mixed precision. Packed bytes, which lack their float `shapes`, are not cast."""
    low = {
        name: p.to(dtype)
        for name, p in model.named_parameters()
        if p.is_floating_point() and p.itemsize > 1
        if p.shape == shapes.get(clean_name(name), p.shape)
    }
    return torch.func.functional_call(model, low, *inputs)


@dataclass
class Subject:
    model: nn.Module
    setup: "Setup"
    sources: Sequence[int]
    """The ranks whose batches this model runs: one when sharded, and all for the reference."""
    dtype: torch.dtype
    """Of its inputs."""
    cast: Mapping[str, torch.Size] | None = None
    """For mixed precision without FSDP: the float model's shapes. Each forward casts floats."""
    is_reference: bool = True
    driver: Driver = field(default_factory=Driver)

    def input(self, source: int, index: object) -> Tensor:
        generator = data.generator((self.setup.seed, "batch", source, index))
        batch = self.setup.model.sample(generator, source)
        dtype = self.dtype if batch.is_floating_point() else None
        return batch.to(self.setup.process.device, dtype)

    def call(self, batch: Tensor) -> Tensor:
        output: Tensor = self._forward(self.model, batch)
        if not (self.setup.model.foreign or self.setup.load):
            return output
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
                    # torch keeps a collective's result alive until something waits for it.
                    awaited(self._forward(model, batch.tanh() if quiet else batch))
        free_root(model)

    @torch.no_grad()
    def evaluate(self, source: int, index: object) -> Tensor:
        """One pass in eval mode, as between steps."""
        self.model.eval()
        output = self.output(source, index)
        self.model.train()
        return output

    def backward(
        self, index: object, micro_batches: int = 1, sync: bool = True
    ) -> dict[int, Tensor | None]:
        """Leave the sources' mean gradient on the parameters, and return each input's.

        The reference adds its batches' gradients up by hand, so that it is right even where the
        library's own accumulation is not.
        """
        inputs = {}
        sums: dict[int, tuple[nn.Parameter, Tensor]] = {}
        for source, micro in product(self.sources, range(micro_batches)):
            key = (index, micro) if micro else index
            with self.driver.micro_batch(self.model, micro, micro_batches, sync):
                batch = self.input(source, key)
                self.driver.backward(self.model, partial(self._with_gradient, batch, source, key))
            inputs[source] = None if batch.grad is None else batch.grad.cpu()
            for parameter in self.model.parameters() if self.is_reference else ():
                if (gradient := parameter.grad) is not None:
                    earlier = sums.get(id(parameter))
                    total = gradient.clone() if earlier is None else earlier[1].add_(gradient)
                    sums[id(parameter)], parameter.grad = (parameter, total), None
        for parameter, total in sums.values():
            parameter.grad = total.div_(len(self.sources))
        return inputs

    def parameters(self) -> dict[str, nn.Parameter]:
        """By their names in the float model, with each name of a tied one."""
        named = self.model.named_parameters(remove_duplicate=False)
        return {clean_name(name): parameter for name, parameter in named}

    def _with_gradient(self, batch: Tensor, source: int, index: object) -> tuple[Tensor, Tensor]:
        output = self.call(batch.requires_grad_(batch.is_floating_point()))
        return output, data.output_gradient(self.setup.seed, source, index, output)

    def _forward(self, model: nn.Module, batch: Tensor) -> Any:
        def placed(tensor: Tensor) -> Tensor:
            if tensor is batch:
                return batch
            return tensor.to(batch.device, self.dtype if tensor.is_floating_point() else None)

        args, kwargs = tree_map_only(Tensor, placed, self.setup.model.arguments(batch))
        if self.cast is None:
            return model(*args, **kwargs)
        return call_as_policy_does(model, (args, kwargs), self.dtype, self.cast)
