"""What a prepared layer shows in place of each of its tensors while its bytes are not there."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from .. import torch_private
from .layout import Form


class Placeholder(Tensor):
    """Has the tensor's shape, dtype, device and attributes, and refuses to give its values."""

    # Set apart from __dict__, which holds the library's attributes and nothing else.
    __slots__ = ("__explain", "__form", "__locate")
    __deepcopy__ = None  # type: ignore[assignment]  # so that copying takes the way of pickling

    def __new__(cls, form: Form) -> Self:
        # Strides of zero keep tools that add up storages from counting the whole tensor.
        strides = (0,) * len(form.shape)
        named: type[Self] = _named(form.cls.__name__)
        return torch_private.make_wrapper(named, form.shape, strides=strides, dtype=form.dtype)

    def __init__(self, form: Form) -> None:
        self.__form = form

    def bind(self, explain: Callable[[], str], locate: Callable[[], torch.device]) -> Self:
        self.__explain, self.__locate = explain, locate
        return self

    def stands_for(self) -> Form:
        return self.__form

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Placeholder, (self.__form,), (self.__explain, self.__locate, vars(self))

    def __setstate__(self, state: Any) -> None:
        vars(self.bind(*state[:2])).update(state[2])

    def __repr__(self) -> str:  # type: ignore[override]
        form = self.__form
        return f"Placeholder({form.cls.__name__}, {form.dtype}, {list(form.shape)})"

    def __getattr__(self, name: str) -> Any:
        if name == torch_private.PARAMETER_MARK:  # or callers would complain of its type
            return issubclass(self.__form.cls, nn.Parameter)
        if not name.startswith("_") and hasattr(self.__form.cls, name):
            raise AttributeError(self.__explain())
        raise AttributeError(f"{self.__form.cls.__name__!r} object has no attribute {name!r}")

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.__locate()

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self.device.type == "meta"

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        self._refuse()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode:
            raise NotImplementedError(
                "Training a tensor of a quantized layer is not supported once it is prepared for "
                "sharding. Set requires_grad before shardable.prepare_."
            )
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The bytes move with their parameter, so there is nothing to move here."""
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self.__explain())

    # These reach the memory without passing through the dispatcher.
    data_ptr = numpy = tolist = __dlpack__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this keeps nn.TransformerEncoderLayer off a fast path that never calls its layers.
        with torch_private.unintercepted():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        inputs = torch_private.leaves((args, kwargs))
        next(item for item in inputs if isinstance(item, Placeholder))._refuse()


@functools.cache
def _named(name: str) -> Any:
    """peft tells formats apart by class name. Down the wrong path, it would miss our refusal."""
    return type(name, (Placeholder,), {"__module__": __name__})
