"""Converts between one layer's bytes and the entries that its library saves."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import objects, torch_private
from ..core import layout, views
from ..core.layer import Layer
from ..core.placeholders import Placeholder


@dataclass
class Unpacked:
    """A whole copy of a layer's state which the model does not share."""

    layer: Layer
    prefix: str
    regions: list[Tensor]
    # The layer's entries that are not carried, such as the bias.
    others: dict[str, Any]

    @classmethod
    def of(cls, layer: Layer, prefix: str, packed: Tensor, others: dict[str, Any]) -> "Unpacked":
        """Copies, as torch.save and safetensors refuse tensors of several dtypes in one storage."""
        data = packed.view(torch.uint8)
        regions = [data[region.start : region.stop].clone() for region in layer.layout.regions]
        return cls(layer, prefix, regions, others)

    def _values(self) -> list[Any]:
        return list(views.over(self.layer.weights.placeholders, self.regions).value)

    def restored(self) -> AbstractContextManager[torch.nn.Module]:
        """The library's own layer, holding this state."""
        return self.layer.original.restored(self._values(), self.others)

    def state_dict(self) -> dict[str, Any]:
        with self.restored() as module:
            return dict(module.state_dict())

    def load_(self, given: dict[str, Any]) -> list[str]:
        """Make `state_dict` give `given`, or raise. Returns the tensors that it had to leave."""
        before = [region.clone() for region in self.regions]
        own = self.state_dict()
        # Most entries are the layer's own memory, and can be written without the library's help.
        mine = _storages([self.regions, self.others])
        for name, value in own.items():
            if _storages(value) & mine:
                self._copy(name, value, given[name])
        with self.restored() as module:
            known = self.layer.backend.finish_loading_(module, given)
            if not known:
                self._load_by_library(module, given)
        for name, value in self.state_dict().items():
            if self.others.get(name) is not None:
                if not isinstance(value, Tensor):  # extra state, which every rank is to load
                    self.others[name] = given[name]
            elif not same(value, given[name]):
                self._refuse(name, "has other settings, or its library cannot load it")
        changed = [not torch.equal(old, new) for old, new in zip(before, self.regions, strict=True)]
        return [] if known or not any(changed) else self._untouched(_storages(own), changed)

    def _load_by_library(self, module: torch.nn.Module, given: dict[str, Any]) -> None:
        """For what it saves in another form, or works out from the rest as it loads."""
        try:
            module.load_state_dict(dict(given), strict=False)
        except RuntimeError as error:
            raise ValueError(
                f"The state dict does not fit {self.layer.label}, whose library refuses it. "
                "Quantize the model as the saved one was."
            ) from error
        slots, targets = self.layer.slots, self._values()
        for slot, target, loaded in zip(slots, targets, self.layer.original.values(), strict=True):
            self._copy(objects.dotted(slot[:2]), target, loaded)

    def _copy(self, name: str, target: Any, source: Any) -> None:
        targets, sources = layout.data_tensors(target), layout.data_tensors(source)
        # These are plain numbers, which load_state_dict would cast too.
        if isinstance(self.others.get(name), Tensor):
            if getattr(source, "shape", None) != target.shape:
                self._refuse(name, f"is not of shape {list(target.shape)}")
            target.copy_(source)
            return
        if _forms(targets) != _forms(sources):
            self._refuse(name, f"holds {_forms(sources)} in place of {_forms(targets)}")
        for path, tensor in targets.items():
            if layout.extent(tensor) != layout.extent(sources[path]):
                _unexpanded(tensor, tensor).copy_(_unexpanded(sources[path], tensor))

    def _untouched(self, saved: set[int], changed: list[bool]) -> list[str]:
        found = []
        for slot, value in zip(self.layer.slots, self.layer.weights.placeholders, strict=True):
            if slot.name in torch_private.unsaved_buffers(self.layer.parts[slot.part]):
                continue
            for path, item in objects.walk(value):
                index = item.stands_for().region if isinstance(item, Placeholder) else None
                if index is not None and not (
                    changed[index] or _storages(self.regions[index]) & saved
                ):
                    found.append(self.prefix + objects.dotted((*slot[:2], *path)))
        return found

    def _refuse(self, name: str, problem: str) -> NoReturn:
        raise ValueError(
            f"{self.prefix}{name} does not fit {self.layer.label}: it {problem}. Quantize the "
            "model as the saved one was."
        )


def _storages(value: Any) -> set[int]:
    return {layout.extent(tensor).storage for tensor in layout.data_tensors(value).values()}


def _forms(tensors: dict[objects.Path, Tensor]) -> str:
    forms = (f"{objects.dotted(path)} {t.dtype} {list(t.shape)}" for path, t in tensors.items())
    return ", ".join(form.strip() for form in forms) or "no tensor"


def _unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """Without the repeats of an expanded `like`, which cannot be written to."""
    strides = layout.plain(like).stride()
    return layout.plain(tensor)[tuple(slice(None if stride else 1) for stride in strides)]


def _bits(tensor: Tensor) -> Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(layout.plain(tensor))
    return flat.view(torch.uint8)


def same(ours: Any, theirs: Any) -> bool:
    first, second = layout.data_tensors(ours), layout.data_tensors(theirs)
    plain = list(first) == [()]  # then its class may be Parameter, which is of no account
    if _forms(first) != _forms(second):
        return False
    if not plain and list(layout.describe(ours)) != list(layout.describe(theirs)):
        return False
    return all(torch.equal(_bits(tensor), _bits(second[path])) for path, tensor in first.items())
