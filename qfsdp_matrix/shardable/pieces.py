"""Goes through a model, sharded or not, with only one layer or FSDP1 unit whole at a time.

Every rank takes the same way through it, and so makes the same collectives.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from . import adapters, dequantizing, find, objects, units
from .convert import Unpacked
from .layer import Layer, layers_of
from .ranks import Ranks
from .torch_private import MODULES

Entries = dict[str, Tensor]


def float_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The float model's state dict, one entry at a time, with the active adapters merged in.

    Every rank calls it and takes every entry. The tensors are copies, and the model is unchanged.
    """
    for piece in Reader(model).pieces(floats=True):
        while piece:
            name = next(iter(piece))
            yield name, piece.pop(name)


class Reader:
    def __init__(self, model: nn.Module) -> None:
        self.model = model = units.outermost(model)
        self.ranks = Ranks(model)
        self.layers = {layer.module: layer for layer in self.ranks.each(_prepared_layers, model)}
        self._carried = {m for layer in self.layers.values() for m in layer.modules()}
        self._float_dtype = dequantizing.float_dtype(adapters.base_model(model))
        # Under FSDP1: each module's unit, and the tensors that were gathered and not yet taken.
        self._units: dict[nn.Module, FullyShardedDataParallel] = {}
        self._gathered: dict[nn.Module, Entries] = {}
        self._find_units(model, None)
        if not self._units:
            model.state_dict()  # has FSDP2 put back the shards of units that it left gathered
        self._own(model)  # FSDP1 takes the first unit that it is asked about for the root

    def pieces(self, floats: bool) -> Iterator[Entries]:
        """The model without its adapters: merged and dequantized, or in its library's format."""
        base = adapters.base_model(self.model)
        if floats:
            self.ranks.each(adapters.check_mergeable, self.model)
        return self._walk(base, "", floats)

    def _walk(self, module: nn.Module, prefix: str, floats: bool) -> Iterator[Entries]:
        module = units.unwrapped(module)
        with torch.no_grad():
            piece = self._piece(module, floats)
        if piece:
            yield {prefix + name: piece.pop(name) for name in list(piece)}
        if not adapters.is_adapted(module):
            for name, child in _children(module):
                yield from self._walk(child, f"{prefix}{name}.", floats)
        elif not floats:
            yield from self._walk(adapters.original(module), prefix, floats)

    def _piece(self, module: nn.Module, floats: bool) -> Entries:
        if adapters.is_adapted(module) and not floats:
            return {}
        if adapters.is_adapted(module):
            merged = self.ranks.each(adapters.merged, self._float_copy(module))
            return dequantizing.entries(merged)
        if layer := self.layers.get(module):
            if floats:
                return dequantizing.entries(self._dequantized(layer))
            whole = self._whole_layer(layer)
            return self.ranks.each(lambda: _unpacked(layer, *whole).state_dict())
        return {} if module in self._carried else self._own(module)

    def _whole_layer(self, layer: Layer) -> tuple[Tensor, Entries]:
        others = {
            objects.dotted((path, name)): tensor
            for path, part in layer.parts.items()
            for name, tensor in self._own(part).items()
        }
        return self._own(layer.carrier)[layer.layout.name], others

    def _dequantized(self, layer: Layer) -> nn.Module:
        def work(packed: Tensor, others: Entries) -> nn.Module:
            with _unpacked(layer, packed, others).restored() as module:
                return dequantizing.float_layer(module, layer.label, self._float_dtype)

        return self.ranks.each(work, *self._whole_layer(layer))

    def _float_copy(self, module: nn.Module) -> nn.Module:
        """`module` and all below it, whole and dequantized, for peft to merge in."""
        module = units.unwrapped(module)
        if layer := self.layers.get(module):
            twin = self._dequantized(layer)
        else:
            twin = adapters.bare_copy(module, self._own(module))
        for name, child in _children(module):
            if units.unwrapped(child) not in self._carried or child in self.layers:
                vars(twin)[MODULES][name] = self._float_copy(child)
        return twin

    def _own(self, module: nn.Module) -> Entries:
        """Whole copies of the tensors of `module` itself."""
        if (unit := self._units.get(module)) is not None:
            if module not in self._gathered:
                self._gather_unit(unit)
            # An empty entry stays, or a module that is used twice would gather its unit again.
            found = self._gathered.pop(module) if self._gathered[module] else {}
        else:
            found = {n: units.full_tensor(t).clone() for n, t in units.own_tensors(module).items()}
        if any(tensor.is_meta for tensor in found.values()):
            raise ValueError("The model is on the meta device. Load its weights first.")
        return found

    def _gather_unit(self, unit: FullyShardedDataParallel) -> None:
        # The copies let the unit go back at once, so that the caller may use the model meanwhile.
        with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
            for module, its_unit in self._units.items():
                if its_unit is unit:
                    own = units.own_tensors(module)
                    self._gathered[module] = {n: t.detach().clone() for n, t in own.items()}

    def _find_units(self, module: nn.Module, unit: FullyShardedDataParallel | None) -> None:
        if isinstance(module, FullyShardedDataParallel):
            unit = module
        if unit is not None:
            self._units[module] = unit
        for child in module.children():
            self._find_units(child, unit)


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, with each name of a child that has several."""
    return [(n, child) for n, child in vars(module)[MODULES].items() if child is not None]


def _prepared_layers(model: nn.Module) -> list[Layer]:
    layers = layers_of(model)
    if label := find.first_unprepared(model, (m for p in layers for m in p.modules())):
        raise NotImplementedError(
            f"Reading {label} is not supported, as it is quantized and was not prepared. Call "
            "shardable.prepare_ before sharding the model."
        )
    return layers


def _unpacked(layer: Layer, packed: Tensor, others: Entries) -> Unpacked:
    layer.layout.check(packed, layer.label)
    return Unpacked.of(layer, "", packed, others)
