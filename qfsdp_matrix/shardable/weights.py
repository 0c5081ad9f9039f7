"""What a prepared layer's attributes give.

They give the library's real objects whenever the bytes are whole: before sharding, and while FSDP
has them gathered. At other times they give stand-ins, which raise if their values are used.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import objects
from .absent import Absent
from .layout import Form
from .location import Location, Place
from .views import Views, is_aligned


class Weights:
    def __init__(self, label: str, location: Location) -> None:
        self._label, self.location = label, location
        self.resting: list[Any] = []
        """The library's objects with a stand-in for each tensor, in the order of the slots."""
        self.views: Views | None = None
        """The real objects, while the bytes are whole."""
        self.calls: list[None] = []
        """One entry for each call in progress. Unlike a counter, a list is safe among threads."""
        self.were_read = True
        """Whether the objects were handed out since the last call, and so may have changed."""
        # The views outlast a gather, as the next one comes to the same place.
        self._kept: Views | None = None
        self._place: Place | None = None

    def rest(self, values: list[Any], forms: dict[int, Form]) -> None:
        """Begin afresh from the library's `values`, which have just been packed."""

        def stand_in(tensor: Tensor) -> Absent:
            return Absent(forms[id(tensor)]).bind(self.problem, self.device)

        self.forget()
        self.resting = objects.Copy(values, objects.holders(values), stand_in).value

    def device(self) -> torch.device:
        return self.location.packed().device

    def problem(self) -> str:
        """Why a stand-in cannot be used."""
        place = self.location.find()
        kept = "This stand-in for a tensor of {} has no values. Read the layer's attribute again."
        return (place if isinstance(place, str) else kept).format(self._label)

    def current(self) -> list[Any]:
        if is_dynamo_compiling():
            if not self.are_real_when_compiled():
                return self._current_uncompiled()  # type: ignore[no-any-return]
        elif not self.calls:
            self.were_read = True
            self.refresh()
        views = self.views
        return self.resting if views is None else views.values

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _current_uncompiled(self) -> list[Any]:
        return self.current()

    def are_real_when_compiled(self) -> bool:
        """Compiled code cannot look at a storage, and relies on the calls to `moved_to`."""
        return self.views is not None and self.location.packed().dtype == self.location.layout.dtype

    def moved_to(self, packed: Tensor) -> None:
        was_sharded = self.location.is_sharded
        self.location.note(packed)
        if self.location.is_sharded != was_sharded or (self._kept and self._kept.is_a_copy):
            self.release()  # or they would keep the unsharded bytes alive
        # FSDP1 calls this on the stream that gathers. A copy that was made there could be given to
        # the next gather while the layer still reads it, so it is left to the layer's own call.
        place = self.location.find()
        if isinstance(place, str) or is_aligned(place):
            self.refresh()
        else:
            self.release()

    def refresh(self) -> Views | None:
        """Make `views` true of this moment."""
        place = self.location.find()
        if place is self._place and self.views is not None:
            return self.views
        if isinstance(place, str):
            self._hide()
            return None
        if self._kept is None or place != self._place:
            self.release()
            self._kept = Views(self.resting, self.location.layout, place)
        elif self.views is None:
            self._kept.copy.share_settings(to_copy=True)
        self._place, self.views = place, self._kept
        return self.views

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
