"""The submodule that holds a layer's bytes as one plain parameter, which FSDP shards."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import files, layout

if TYPE_CHECKING:
    from .layer import Layer


class Carrier(nn.Module):
    """Tells its layer whenever the bytes move, and before anyone else gets to see them."""

    def __init__(self, layer: "Layer") -> None:
        super().__init__()
        self.layer = layer
        self.register_state_dict_pre_hook(_before_saving_or_loading)
        self.register_load_state_dict_pre_hook(_before_saving_or_loading)
        self.register_load_state_dict_pre_hook(_check_entry)
        self.register_load_state_dict_post_hook(_after_loading)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Called only if this is an FSDP unit of its own, so that the layer runs inside it."""
        return self.layer.run(args, kwargs)

    def extra_repr(self) -> str:
        return f"{self.layer.layout.size} bytes"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __setattr__(self, name: str, value: Any) -> None:
        """Both FSDP versions put each new form of the parameter in place through this."""
        super().__setattr__(name, value)
        if isinstance(value, Tensor):
            self.layer.weights.moved_to(value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # zero_grad calls this in every step. FSDP also calls the next, which always looks.
        if self.layer.may_have_changed():
            self.layer.commit()
        return super().named_modules(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        self.layer.commit()
        return super().named_parameters(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `to_empty` and the casts go through. Bytes held as floats are not cast."""
        _before_saving_or_loading(self)
        packed = self.layer.packed()
        if packed.is_floating_point():
            probe = fn(torch.empty(0, dtype=packed.dtype, device=packed.device))
            if probe.dtype != packed.dtype:
                fn = operator.methodcaller("to", probe.device)
        super()._apply(fn, recurse)
        _after_loading(self)
        return self

    def __getstate__(self) -> Any:
        self.layer.commit()
        return super().__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Bytes that wait on a disk are copied to the disk. peft copies every layer for DoRA."""
        twin = memo[id(self)] = object.__new__(type(self))
        state, packed = self.__getstate__(), self.layer.packed()
        if (store := files.store_of(packed)) and id(packed) not in memo:
            memo[id(packed)] = nn.Parameter(files.copied(packed, store), requires_grad=False)
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin


def _before_saving_or_loading(carrier: Carrier, *args: Any) -> None:
    carrier.layer.commit()
    carrier.layer.invalidate()  # for saving too: a distributed checkpoint loads into the result


def _after_loading(carrier: Carrier, *args: Any) -> None:
    carrier.layer.invalidate()
    carrier.layer.weights.refresh()


def _check_entry(carrier: Carrier, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Before a load into `carrier`: refuse other bytes, even where strict=False would let them by.

    An error that is listed, and not raised, lets FSDP1 put its parameters back first.
    """
    layer, errors = carrier.layer, rest[-1]
    expected = layer.layout
    for key in [key for key in state if key.startswith(prefix)]:
        value = state[key]
        if key != prefix + expected.name:
            problem = f"is of another format, layout or version than {expected.name}"
        elif not isinstance(value, Tensor):
            continue
        elif value.dtype != expected.dtype:
            problem = f"was cast from {expected.dtype} to {value.dtype}"
        elif (
            isinstance(value, DTensor)
            or value.is_meta
            or layout.header_of(value) == expected.header
        ):
            continue
        else:
            problem = "does not start with this layer's header"
        del state[key]
        errors.append(
            f"Loading {key} into {layer.label} is not supported: it {problem}. Quantize and "
            "prepare the model for sharding as the saved one was, or move the weights with "
            "shardable.full_state_dict and shardable.load_full_state_dict_."
        )
