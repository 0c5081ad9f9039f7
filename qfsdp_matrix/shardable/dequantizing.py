"""Has each library give a layer's weights as floats."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import torch_private
from .layout import FLOATS
from .libraries import is_a


class FloatLayer(nn.Module):
    """Holds the parameters that the float model has in a quantized layer's place."""

    def __init__(self, parameters: dict[str, Tensor], transposed: bool) -> None:
        super().__init__()
        self.transposed = transposed
        for name, value in parameters.items():
            self.register_parameter(name, nn.Parameter(value.contiguous(), requires_grad=False))
        if "bias" not in parameters:
            self.register_parameter("bias", None)


def entries(module: nn.Module) -> dict[str, Tensor]:
    state = dict(module.state_dict())
    if isinstance(module, FloatLayer) and module.transposed:
        state["weight"] = state["weight"].T.contiguous()
    return state


def float_dtype(model: nn.Module) -> torch.dtype:
    """For the formats that do not record which dtype they were quantized from."""
    configured = getattr(getattr(model, "config", None), "dtype", None)
    if isinstance(configured, torch.dtype):
        return configured
    floats = [p for p in model.parameters() if p.dtype in FLOATS]
    votes = Counter(p.dtype for p in [p for p in floats if not p.requires_grad] or floats)
    return votes.most_common(1)[0][0] if votes else torch.float32


def float_layer(layer: Any, label: str, dtype: torch.dtype) -> FloatLayer:
    """`layer` is the library's own, and whole."""
    own = dict(layer.named_parameters(recurse=False))
    if parametrize.is_parametrized(layer):
        floats = {name: getattr(layer, name) for name in layer.parametrizations} | own
    elif any(map(_dequantizes_itself, own.values())):
        floats = {name: _of_subclass(tensor) for name, tensor in own.items()}
    else:
        floats = {"weight": _weight(layer, label, dtype)}
        if isinstance(getattr(layer, "bias", None), Tensor):
            floats["bias"] = layer.bias
    # transformers gives bitsandbytes the transpose of GPT-2's Conv1D weights.
    transposed = getattr(getattr(layer, "source_cls", None), "__name__", "") == "Conv1D"
    return FloatLayer({name: value.detach() for name, value in floats.items()}, transposed)


def _dequantizes_itself(tensor: Tensor) -> bool:
    return torch_private.is_wrapper(tensor) and type(tensor).dequantize is not Tensor.dequantize


def _of_subclass(tensor: Any) -> Tensor:
    if not torch_private.is_wrapper(tensor):
        return tensor  # type: ignore[no-any-return]
    is_nf4 = is_a(tensor, "torchao", "NF4Tensor")
    values: Tensor = tensor.get_original_weight() if is_nf4 else tensor.dequantize()
    # AWQ and SmoothQuant scale the input's columns, where the float model scales the weight's.
    if (input_scale := getattr(tensor, "act_pre_scale", None)) is not None:
        values = values * input_scale
    return values.to(tensor.dtype)


def _weight(layer: Any, label: str, dtype: torch.dtype) -> Tensor:
    weight: Tensor
    if is_a(layer, "bitsandbytes", "Linear4bit", "Embedding4bit"):
        from bitsandbytes import functional

        weight = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    elif is_a(layer, "bitsandbytes", "Linear8bitLt", "Embedding8bit"):
        from bitsandbytes import functional

        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        weight = functional.int8_vectorwise_dequant(layer.weight.data, scales).to(dtype)
    elif is_a(layer, "modelopt", "RealQuantLinear"):
        weight = layer.weight_quantizer(layer.weight)
        if (input_scale := layer.input_quantizer.pre_quant_scale) is not None:
            weight = (weight * input_scale).to(weight.dtype)
    elif is_a(layer, "hqq", "HQQLinear"):
        weight = layer.dequantize()
    else:
        weight = _from_its_calls(layer, label, dtype)
    return weight


def _from_its_calls(layer: Any, label: str, dtype: torch.dtype) -> Tensor:
    """For a library that we do not know: a linear layer gives its weight for the unit vectors."""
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
        if (actual - expected).norm() <= max(1e-4, 4 * torch.finfo(dtype).eps) * expected.norm():
            return columns.T
    raise NotImplementedError(
        f"Dequantizing {label} is not supported: its library is unknown, and it is no plain linear "
        "layer. Take its tensors from shardable.full_state_dict."
    )
