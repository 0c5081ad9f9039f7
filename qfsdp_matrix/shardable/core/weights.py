"""What a prepared layer's attributes give: the library's real objects, or placeholders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import objects
from ..torch_private import write_count
from .guard import refusal
from .layout import Form
from .location import Location, Place
from .placeholders import Placeholder
from .views import Views, is_aligned


class Weights:
    """For one packing of a layer. `values` are the library's objects, just packed."""

    def __init__(
        self, label: str, location: Location, values: list[Any], forms: dict[int, Form]
    ) -> None:
        def placeholder(tensor: Tensor) -> Placeholder:
            return Placeholder(forms[id(tensor)]).bind(self.problem, self.device)

        self._label, self.location = label, location
        self.placeholders: list[Any] = objects.Copy(values, placeholder).value
        """The library's objects with a placeholder for each tensor, in the order of the slots."""
        self.views: Views | None = None
        """The real objects, while the bytes are whole."""
        self.calls: list[None] = []
        """One entry for each call in progress. Unlike a counter, a list is safe among threads."""
        self.were_read = True
        """Whether the objects were handed out since the last call, and so may have changed."""
        # The views outlast a gather, as the next one comes to the same place.
        self._kept: Views | None = None
        self._place: Place | None = None

    def device(self) -> torch.device:
        return self.location.packed().device

    def problem(self) -> str:
        """Why a placeholder cannot be used."""
        place = self.location.find()
        kept = (
            "This placeholder for a tensor of {} has no values. Read the layer's attribute again."
        )
        return (place if isinstance(place, str) else kept).format(self._label)

    def current(self) -> list[Any]:
        if is_dynamo_compiling():
            if not self.are_real_when_compiled():
                return self._current_uncompiled()  # type: ignore[no-any-return]
        elif not self.calls:
            self.were_read = True
            self.refresh()
        views = self.views
        return self.placeholders if views is None else views.values

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _current_uncompiled(self) -> list[Any]:
        return self.current()

    def are_real_when_compiled(self) -> bool:
        """Compiled code cannot look at a storage, and relies on the calls to `moved_to`."""
        return self.views is not None and self.location.packed().dtype == self.location.layout.dtype

    def sound_views(self) -> Views | None:
        """The real objects, if there are any and nobody has changed them."""
        views = self.refresh()
        # Most calls follow one another with nobody touching the weights, and can skip this.
        may_have_changed = self.were_read or self.location.is_sharded
        if views is not None and may_have_changed and not views.is_intact():
            return None
        return views

    def call(
        self, views: Views, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Run `forward` on `sound_views`, and raise if it changes them."""
        were_checked = self.were_read or self.location.is_sharded
        self.were_read = False
        writes = write_count(views.all_bytes)
        self.calls.append(None)
        try:
            output = forward(*args, **kwargs)
        finally:
            self.calls.pop()
        if write_count(views.all_bytes) != writes:
            raise refusal(self._label, "rewrites one of its frozen tensors")
        if not views.is_intact():
            self.were_read = True  # so the next call takes the change up
            # Unless they were checked, someone may have changed a weight that they had kept.
            if were_checked and not views.were_only_moved():
                raise refusal(self._label, "rewrites one of its frozen tensors")
        if views.is_a_copy:
            self.release()
        return output

    def moved_to(self, packed: Tensor) -> None:
        was_sharded = self.location.is_sharded
        self.location.note(packed)
        if self.location.is_sharded != was_sharded or (self._kept and self._kept.is_a_copy):
            self.release()  # or they would keep the unsharded bytes alive
        # FSDP1 calls this on the stream that gathers. A copy that was made there could be given to
        # the next gather while the layer still reads it, so it is left to the layer's own call.
        place = self.location.find()
        if isinstance(place, str) or is_aligned(place):
            self._look_at(place)
        else:
            self.release()

    def refresh(self) -> Views | None:
        """Make `views` true of this moment."""
        place = self.location.find()
        if place is not self._place or self.views is None:
            self._look_at(place)
        return self.views

    def _look_at(self, place: Place | str) -> None:
        if isinstance(place, str):
            self._hide()
            return
        if self._kept is None or place != self._place:
            self.release()
            self._kept = Views(self.placeholders, self.location.layout, place)
        elif self.views is None:
            self._kept.copy.share_settings(to_copy=True)
        self._place, self.views = place, self._kept

    def _hide(self) -> None:
        """A setting that was changed on the real objects, such as a threshold, stays changed.

        A tensor that was changed does not, just as for a float model.
        """
        if self.views is None:
            return
        if self.were_read and not self.views.is_intact():
            self.forget()
        else:
            self.views.copy.share_settings(to_copy=False)
            self.views = None

    def release(self) -> None:
        self._hide()
        self.forget()

    def forget(self) -> None:
        """Drop the real objects, and whatever was done to them."""
        self.views = self._kept = self._place = None
        self.were_read = True

    def __getstate__(self) -> dict[str, Any]:
        if self.views is not None:
            self.views.copy.share_settings(to_copy=False)
        return vars(self) | {"views": None, "_kept": None, "_place": None, "calls": []}
