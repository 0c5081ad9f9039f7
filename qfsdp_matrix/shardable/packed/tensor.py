"""A frozen weight that holds a checkpoint's tensors, and is decoded for each use."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import torch_private

Stored = dict[str, Tensor]
"""A weight's tensors by the file's names, with "weight" in place of the parameter's own name."""
Decode = Callable[[Stored], Tensor]
"""Gives one matrix. It must pickle."""

aten = torch.ops.aten
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class _Decoder(partial[Tensor]):
    def __deepcopy__(self, memo: Any) -> Self:
        """torch.compile compares a weight's with a copy of it."""
        return self


class Packed(Tensor):
    """Has the float weight's shape and dtype. With three dimensions, the first counts experts."""

    def __new__(cls, stored: Stored, decode: Decode, shape: Any, dtype: torch.dtype) -> Self:
        device = max(stored.values(), key=Tensor.numel).device
        return torch_private.make_wrapper(cls, shape, dtype=dtype, device=device)

    def __init__(self, stored: Stored, decode: Decode, shape: Any, dtype: torch.dtype) -> None:
        self.keys, self.decode = tuple(sorted(stored)), decode
        vars(self).update(stored)

    def stored(self) -> Stored:
        return {key: getattr(self, key) for key in self.keys}

    def dequantize(self) -> Tensor:
        if self.ndim == 3:
            return torch.stack([self.expert(i).dequantize() for i in range(len(self))])
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.decode(self.stored()).to(self.dtype)

    def expert(self, index: int) -> "Packed":
        stored = {key: tensor[index] for key, tensor in self.stored().items()}
        return Packed(stored, self.decode, self.shape[1:], self.dtype)

    def _with(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "Packed":
        stored = {key: change(tensor) for key, tensor in self.stored().items()}
        return Packed(stored, self.decode, self.shape, dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({', '.join(self.keys)}, {self.dtype}, {list(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.keys), (self.decode, self.dtype)

    @staticmethod
    def __tensor_unflatten__(stored: Stored, context: Any, shape: Any, stride: Any) -> "Packed":
        decode, dtype = context
        return Packed(stored, decode, shape, dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.unintercepted():
            if func is nn.functional.linear:
                return _linear(*args, **(kwargs or {}))
            if func in _MATMULS and isinstance(args[1], Packed) and args[1].ndim == 2:
                return _Project.apply(args[0], args[1], None, True)
            if func is Tensor.__getitem__ and args[0].ndim == 3 and _is_one_index(args[1]):
                _check_frozen(args[0])
                return args[0].expert(int(args[1]))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return first._with(func, first.dtype)
        if func is aten._to_copy.default:
            move = partial(Tensor.to, device=kwargs.get("device"))
            return first._with(move, kwargs.get("dtype") or first.dtype)
        if func is aten.copy_.default and all(isinstance(each, Packed) for each in args[:2]):
            for key, tensor in first.stored().items():
                tensor.copy_(getattr(args[1], key))
            return first
        if isinstance(first, Packed) and torch_private.writes_in_place(func):
            raise NotImplementedError(
                "Changing a packed weight is not supported. To merge adapters, use "
                "shardable.save_pretrained(model, folder, merge=True)."
            )
        if func is aten.split.Tensor:  # as FSDP2 does, which would then hold the decoded weight
            raise NotImplementedError(
                "Splitting a packed weight is not supported. Call shardable.prepare_ first."
            )
        args, kwargs = torch_private.map_only(Packed, Packed.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _is_one_index(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.ndim == 0 and index.dtype != torch.bool
    return type(index) is int


def _check_frozen(weight: Tensor) -> None:
    if weight.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "Training a packed weight is not supported. Freeze it, and train adapters beside it."
        )


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    _check_frozen(weight)
    return _Project.apply(input, weight, bias, False)


class _Project(torch.autograd.Function):
    """Decodes in the forward and again in the backward. Autograd would keep the decoded weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Packed, bias: Any, is_transposed: bool) -> Tensor:
        ctx.weight, ctx.is_transposed = weight, is_transposed
        # FSDP's mixed precision casts the input, and cannot reach the weight.
        values = weight.dequantize().to(x.dtype)
        return x @ values if is_transposed else nn.functional.linear(x, values, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        of_input = of_bias = None
        if ctx.needs_input_grad[0]:
            values = ctx.weight.dequantize().to(gradient.dtype)
            of_input = gradient @ (values.T if ctx.is_transposed else values)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(math.prod(gradient.shape[:-1]), -1).sum(0)
        return of_input, None, of_bias, None


def fold_(
    module: nn.Module, name: str, keys: list[str], decode: Decode, shape: Any, dtype: torch.dtype
) -> None:
    """Make the parameters `keys` one weight. The module's state dict keeps them, by those names."""
    held = {key: getattr(module, key) for key in keys}
    stored = {key.replace(name, "weight", 1): value.detach() for key, value in held.items()}
    for key in keys:
        delattr(module, key)
    weight = Packed(stored, _Decoder(decode), shape, dtype)
    trains = any(value.requires_grad for value in held.values())
    module.register_parameter(name, nn.Parameter(weight, requires_grad=trains))
    module.register_state_dict_post_hook(partial(_save_as_in_the_file, name))
    module.register_load_state_dict_pre_hook(partial(_load_as_in_the_file, name))


def _in_the_file(name: str, key: str) -> str:
    return key.replace("weight", name, 1)


def _save_as_in_the_file(name: str, module: Any, state: Any, prefix: str, metadata: Any) -> None:
    if isinstance(state.get(prefix + name), Packed):
        stored = state.pop(prefix + name).stored()
        state.update({prefix + _in_the_file(name, key): value for key, value in stored.items()})


def _load_as_in_the_file(name: str, module: Any, state: Any, prefix: str, *rest: Any) -> None:
    weight = getattr(module, name)
    names = {key: prefix + _in_the_file(name, key) for key in weight.keys}
    if all(full in state for full in names.values()):
        stored = {key: state.pop(full) for key, full in names.items()}
        state[prefix + name] = Packed(stored, weight.decode, weight.shape, weight.dtype)


def one_expert_at_a_time_(experts: Any) -> None:
    """transformers' other ways take all the experts at once, which would all be decoded."""
    experts.config._experts_implementation = "eager"
