"""The submodule that holds a layer's bytes as one plain parameter, which FSDP shards."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import nn

from . import disk
from .saving import check_entry


class Carrier(nn.Module):
    """Tells its layer whenever the bytes move, and before anyone else gets to see them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.register_state_dict_pre_hook(_before_saving_or_loading)
        self.register_load_state_dict_pre_hook(_before_saving_or_loading)
        self.register_load_state_dict_pre_hook(check_entry)
        self.register_load_state_dict_post_hook(_after_loading)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Called only if this is an FSDP unit of its own, so that the layer runs inside it."""
        return self.layer.run(args, kwargs)

    def extra_repr(self) -> str:
        return f"{self.layer.layout.size} bytes"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __setattr__(self, name: str, value: Any) -> None:
        """Both generations of FSDP put each new form of the parameter in place through this."""
        super().__setattr__(name, value)
        if isinstance(value, torch.Tensor):
            self.layer.weights.moved_to(value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # zero_grad calls this in every step. FSDP also calls the next, which always looks.
        if self.layer.weights.were_read or self.layer.changes.registered():
            self.layer.changes.keep()
        return super().named_modules(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        self.layer.changes.keep()
        return super().named_parameters(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """What `to`, `to_empty` and the casts go through."""
        _before_saving_or_loading(self)
        super()._apply(*args, **kwargs)
        _after_loading(self)
        return self

    def __getstate__(self) -> Any:
        self.layer.changes.keep()
        return super().__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Bytes that wait on a disk are copied to the disk. peft copies every layer for DoRA."""
        twin = memo[id(self)] = object.__new__(type(self))
        state, packed = self.__getstate__(), self.layer.packed()
        if (folder := disk.folder_of(packed)) and id(packed) not in memo:
            memo[id(packed)] = nn.Parameter(disk.parked(packed, folder), requires_grad=False)
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin


def _before_saving_or_loading(carrier: Carrier, *args: Any) -> None:
    carrier.layer.changes.keep()
    carrier.layer.distrust()  # also for saving: torch.distributed.checkpoint loads into the result


def _after_loading(carrier: Carrier, *args: Any) -> None:
    carrier.layer.distrust()
    carrier.layer.weights.refresh()
