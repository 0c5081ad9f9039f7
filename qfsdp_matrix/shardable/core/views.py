"""A library's own objects over a layer's bytes, and whether anyone has changed them since."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import objects, torch_private
from .layout import Layout, bytes_over
from .location import Place
from .placeholders import Placeholder

# What vectorized kernels assume of an address, and what FSDP1 gives with use_orig_params=True.
_KERNEL_ALIGNMENT = 16


def over(placeholders: list[Any], regions: list[Tensor]) -> objects.Copy:
    """`placeholders` with real tensors, which view the bytes of `regions`."""

    def make(placeholder: Placeholder) -> Tensor:
        form = placeholder.stands_for()
        if form.region is None:
            return form.as_wrapper(regions[0].device)
        return form.within(regions[form.region])

    return objects.Copy(placeholders, make)


class Views:
    """They last as long as the storage does.

    FSDP gathers a unit into the same storage every time, and only resizes it to nothing in
    between. So they are made once, and autograd may keep them from a forward to its backward.
    """

    def __init__(self, placeholders: list[Any], layout: Layout, place: Place) -> None:
        self.is_a_copy = not is_aligned(place)
        self.place = place = _aligned_copy(place, layout.size) if self.is_a_copy else place
        # Tensors that are made in inference mode do not count their writes.
        with torch.inference_mode(False):
            self.all_bytes = bytes_over(*place, layout.size)
            """A write to any of the tensors counts as a write to this one."""
            self.copy = over(
                placeholders, [self.all_bytes[r.start : r.stop] for r in layout.regions]
            )
        self.values: list[Any] = self.copy.value
        self._with_data = [t for t in self.copy.tensors if not torch_private.is_wrapper(t)]
        self._storages = [place.storage] * len(self._with_data)

    def is_intact(self) -> bool:
        """Whether each tensor is in its place, and nobody has assigned to its `data`."""
        return self.copy.is_intact() and self._have_their_memory()

    def were_only_moved(self) -> bool:
        """As when a layer hands its scales from one of its objects to another."""
        return self.copy.holds_all() and self._have_their_memory()

    def _have_their_memory(self) -> bool:
        with torch_private.unintercepted():
            return list(map(Tensor.untyped_storage, self._with_data)) == self._storages

    def is_untouched(self) -> bool:
        """Also that no tensor was added or unfrozen. Too slow for every call of a layer."""
        tensors = objects.tensors(self.values)
        if len(tensors) != len(self.copy.tensors) or any(t.requires_grad for t in tensors):
            return False
        return self.is_intact()


def is_aligned(place: Place) -> bool:
    return (place.storage.data_ptr() + place.start) % _KERNEL_ALIGNMENT == 0


def _aligned_copy(place: Place, size: int) -> Place:
    warnings.warn(
        "FSDP1 has put a prepared layer's bytes at an unaligned address, so each call copies them "
        "and keeps the copy until its backward. Pass use_orig_params=True to save that memory.",
        stacklevel=1,
    )
    return Place(bytes_over(*place, size).clone().untyped_storage(), 0)


def is_alias(new: Any, old: Any) -> bool:
    """Whether `new` is `old` again, as after a `.to()` that had nothing to move."""
    if new is old:
        return True
    if type(new) is not type(old) or not _same_memory(new, old) or new.requires_grad:
        return False
    before = vars(old)
    return all(
        value is None or value is before.get(name) or _same_memory(value, old)
        for name, value in vars(new).items()
    )


def _same_memory(first: Any, second: Any) -> bool:
    if not all(isinstance(t, Tensor) and not torch_private.is_wrapper(t) for t in (first, second)):
        return False
    with torch_private.unintercepted():
        return bool(first.dtype == second.dtype and first.is_set_to(second))
