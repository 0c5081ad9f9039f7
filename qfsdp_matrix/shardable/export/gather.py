"""Makes whole copies of a model's modules, sharded or not, one layer or FSDP1 unit at a time.

Every rank must ask for the same modules in the same order, and so make the same collectives.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .. import objects, torch_private
from ..core.discovery import CHILD
from ..core.layer import Layer, layers_of
from ..torch_private import BUFFERS, MODULES, PARAMETERS
from . import wrappers
from .ranks import Ranks, is_rank_0
from .unpacked import Unpacked

Entries = dict[str, Any]
# The entry that holds the `Layer` itself. Hooks may rename keys, and it tells the final prefix.
MARK = f"{CHILD}.layer"


class Gather:
    def __init__(self, model: nn.Module) -> None:
        self.model = model = wrappers.outermost(model)
        self.ranks = Ranks(model)
        self.layers = {layer.module: layer for layer in layers_of(model)}
        self._carried = {module for layer in self.layers.values() for module in layer.modules()}
        # Under FSDP1: each module's unit, and the tensors that were gathered and not yet taken.
        self._units: dict[nn.Module, FullyShardedDataParallel] = {}
        self._gathered: dict[nn.Module, Entries] = {}
        self._find_units(model, None)
        if not self._units:
            model.state_dict()  # has FSDP2 put back the shards of units that it left gathered
        self.tensors(
            model, clone=False
        )  # FSDP1 takes the first unit that it is asked about for the root

    def children(self, module: nn.Module) -> list[tuple[str, nn.Module]]:
        """Without wrappers and without a layer's parts. A child with several names has each."""
        found = [
            (name, wrappers.unwrapped(child))
            for name, child in vars(module)[MODULES].items()
            if child is not None
        ]
        return [
            (n, child) for n, child in found if child in self.layers or child not in self._carried
        ]

    def tensors(self, module: nn.Module, clone: bool = True) -> Entries:
        """Whole copies of the tensors of `module` itself. `clone` is for those not sharded."""
        if (unit := self._units.get(module)) is not None:
            if module not in self._gathered:
                self._gather_unit(unit)
            # An empty entry stays, or a module that is used twice would gather its unit again.
            found = self._gathered.pop(module) if self._gathered[module] else {}
        else:
            found = wrappers.own_tensors(module)
            for name, tensor in found.items():
                if clone or isinstance(tensor, DTensor):
                    found[name] = wrappers.full_tensor(tensor).clone()
        if any(tensor.is_meta for tensor in found.values()):
            raise ValueError(
                "The model is on the meta device. Call model.to_empty first, or load it."
            )
        return found

    def others(self, layer: Layer) -> Entries:
        """The layer's entries that are not carried, such as the bias."""
        found: Entries = {}
        for path, part in layer.parts.items():
            own = self.tensors(part) | torch_private.extra_state(part)
            found |= {objects.dotted((path, name)): value for name, value in own.items()}
        return found

    def packed(self, layer: Layer) -> Tensor:
        whole: Tensor = self.tensors(layer.carrier)[layer.layout.name]
        return whole

    def unpacked(self, layer: Layer) -> Unpacked:
        others, packed = self.others(layer), self.packed(layer)
        self.ranks.each(layer.layout.check, packed, layer.label)
        return Unpacked.of(layer, "", packed, others)

    def copy(
        self,
        module: nn.Module,
        copy_layer: Callable[[Layer], nn.Module],
        take: Callable[[nn.Module], Entries],
    ) -> nn.Module:
        """`module` and all below it, unsharded. `take` gives a module's own tensors."""
        module = wrappers.unwrapped(module)
        if layer := self.layers.get(module):
            twin = copy_layer(layer)
        else:
            twin = _bare_copy(module, take(module))
        for name, child in self.children(module):
            vars(twin)[MODULES][name] = self.copy(child, copy_layer, take)
        return twin

    def on_rank_0(self, with_bytes: bool = True) -> nn.Module:
        """A copy of the model for its `state_dict()`, with the prepared model's keys.

        Its tensors are whole and on the CPU on rank 0, and absent elsewhere.
        """
        # id -> (the model's tensor, its copy), so that what is tied stays tied.
        copies: dict[int, tuple[Any, Tensor]] = {}

        def on_cpu(original: Any, whole: Any) -> Any:
            if not isinstance(whole, Tensor) or whole is original:
                return whole  # its module may need the very object to save it
            if id(original) not in copies:
                copies[id(original)] = original, whole.cpu()
            return copies[id(original)][1]

        def take(module: nn.Module) -> Entries:
            found = self.tensors(module, clone=False)
            if not is_rank_0():
                return {}
            return {n: on_cpu(getattr(module, n, object()), t) for n, t in found.items()}

        def copy_layer(layer: Layer) -> nn.Module:
            found = {name: on_cpu(object(), each) for name, each in self.others(layer).items()}
            if with_bytes:
                packed = self.packed(layer)
                if is_rank_0():
                    found[f"{CHILD}.{layer.layout.name}"] = on_cpu(layer.layout, packed)
                found[MARK] = layer
            return _Entries(found)

        return self.copy(self.model, copy_layer, take)

    def _gather_unit(self, unit: FullyShardedDataParallel) -> None:
        # The copies let the unit go back at once, so that the caller may use the model meanwhile.
        with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
            for module, its_unit in self._units.items():
                if its_unit is unit:
                    own = wrappers.own_tensors(module)
                    self._gathered[module] = {n: t.detach().clone() for n, t in own.items()}

    def _find_units(self, module: nn.Module, unit: FullyShardedDataParallel | None) -> None:
        if isinstance(module, FullyShardedDataParallel):
            unit = module
        if unit is not None:
            self._units[module] = unit
        for child in module.children():
            self._find_units(child, unit)


class _Entries(nn.Module):
    """Stands in for a layer, and saves what it was given."""

    def __init__(self, entries: Entries) -> None:
        super().__init__()
        self._entries = entries

    def _save_to_state_dict(self, destination: Entries, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self._entries.items()})


def _bare_copy(module: nn.Module, tensors: Entries) -> nn.Module:
    """A module like `module` that has `tensors` for its own, no children, and only saving hooks."""
    twin = object.__new__(type(module))
    attributes, source = vars(twin), vars(module)
    for name, value in source.items():
        if name not in tensors:  # FSDP1 keeps its views there
            attributes[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    attributes |= vars(nn.Module()) | {"training": module.training}
    attributes[torch_private.SAVE_HOOKS] = source[torch_private.SAVE_HOOKS].copy()
    attributes[PARAMETERS] = {n: None for n, p in source[PARAMETERS].items() if p is None}
    attributes[BUFFERS] = dict(source[BUFFERS])
    torch_private.unsaved_buffers(twin).update(torch_private.unsaved_buffers(module))
    for name, tensor in tensors.items():
        if name in attributes[BUFFERS]:
            attributes[BUFFERS][name] = tensor
        else:
            attributes[PARAMETERS][name] = tensor
    return twin
