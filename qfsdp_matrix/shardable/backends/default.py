"""What serves for any library, by a layer's structure alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from .. import objects, torch_private

Forward = Callable[..., Any]


class Backend:
    """A library's class overrides what it does otherwise."""

    incidental: tuple[str, ...] = ("_hf_hook", "_is_hf_initialized", "source_cls")
    """Attributes that change with use, the machine or the way of loading, and not with the format.

    These three are transformers' and accelerate's.
    """

    biases: tuple[str, ...] = ("bias",)
    """The float parameters that stay out of the bytes, so that FSDP casts them as any other."""

    needs_a_quantizer = True
    """Whether `from_pretrained` can load the layer only by a `quantization_config`."""

    def claims(self, layer: Any) -> bool:
        return False

    def is_quantized(self, layer: Any) -> bool:
        """For a layer whose weight may look like any float tensor: unquantized, or once sharded."""
        return False

    def rounds_inputs(self, layer: Any) -> bool:
        """Whether it quantizes its activations, and so may pass no gradient to them."""
        return False

    def why_not_ready(self, layer: Any) -> str | None:
        """What state the layer is in and what to do about it, if its weight cannot be taken yet."""
        return None

    def normalize_(self, layers: Sequence[Any]) -> None:
        """Put tensors where use would move them, so that used and new models agree."""

    def drop_caches_(self, layer: Any) -> None:
        """Forget what the layer has worked out from its scales, which a load would make stale."""

    def drop_scratch_(self, layer: Any) -> None:
        """Forget what the last call has left beside the weight, which the next does not read."""

    def is_finished(self, value: Any) -> bool:
        """Whether a newly assigned value is frozen and quantized, and so needs no further step."""
        return not any(tensor.requires_grad for tensor in objects.tensors(value))

    def float_codes(self, layer: Any) -> list[Tensor]:
        """The parameters of a float dtype that the layer misreads once they are cast."""
        return []

    def count(self, parameter: Tensor) -> int:
        """How many weights the parameter stands for."""
        return parameter.numel()

    def may_wrap_calls(self, layer: Any) -> bool:
        """Whether `wrap_call` has to be asked, which takes time."""
        return False

    def wrap_call(
        self, layer: Any, forward: Forward, args: tuple[Any, ...], is_sharded: bool
    ) -> Forward | None:
        """What to call in place of `forward`, where a prepared layer would go wrong with that."""
        return None

    def finish_loading_(self, layer: Any, state: Mapping[str, Tensor]) -> bool:
        """Load what the layer saves in disguise. False leaves that to its `load_state_dict`."""
        return False

    def dequantize(self, layer: Any, label: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """The float layer's parameters. `dtype` is for formats that do not record their own."""
        own = dict(layer.named_parameters(recurse=False))
        if parametrize.is_parametrized(layer):
            return {name: getattr(layer, name) for name in layer.parametrizations} | own
        if any(map(_dequantizes_itself, own.values())):
            return {
                name: self.values_of(tensor) if torch_private.is_wrapper(tensor) else tensor
                for name, tensor in own.items()
            }
        floats = {"weight": self.float_weight(layer, label, dtype)}
        if isinstance(getattr(layer, "bias", None), Tensor):
            floats["bias"] = layer.bias
        return floats

    def values_of(self, subclass: Any) -> Tensor:
        values: Tensor = subclass.dequantize()
        return values.to(subclass.dtype)

    def float_weight(self, layer: Any, label: str, dtype: torch.dtype) -> Tensor:
        """A linear layer gives its weight for the unit vectors."""
        if hasattr(layer, "in_features"):
            device = next(iter([*layer.parameters(), *layer.buffers()]), torch.empty(0)).device
            basis = torch.eye(layer.in_features, dtype=dtype, device=device)
            sample = torch.linspace(-4, 4, layer.in_features, dtype=dtype, device=device)[None]
            bias = getattr(layer, "bias", None)
            if isinstance(bias, Tensor):  # adding and subtracting it would round the weight
                vars(layer)["bias"] = torch.zeros_like(bias)
            columns: Tensor = type(layer).forward(layer, basis)
            expected, actual = sample @ columns, type(layer).forward(layer, sample)
            vars(layer)["bias"] = bias
            tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
            if (actual - expected).norm() <= tolerance * expected.norm():
                return columns.T
        raise NotImplementedError(
            f"Dequantizing {label} is not supported: its library is unknown, and it is no plain "
            "linear layer. Take its tensors from shardable.full_state_dict."
        )


def _dequantizes_itself(tensor: Tensor) -> bool:
    return torch_private.is_wrapper(tensor) and type(tensor).dequantize is not Tensor.dequantize
