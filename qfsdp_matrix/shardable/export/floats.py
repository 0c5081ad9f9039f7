"""Float copies of a model's modules, in which each library has dequantized its layers."""

from collections import Counter

import torch
from torch import Tensor, nn

from ..core.layer import Layer
from ..core.layout import FLOATS
from .gather import Gather
from .unpacked import Unpacked


class FloatLayer(nn.Module):
    """Holds the parameters that the float model has in a quantized layer's place."""

    def __init__(self, parameters: dict[str, Tensor], transposed: bool) -> None:
        super().__init__()
        self.transposed = transposed
        for name, value in parameters.items():
            self.register_parameter(name, _frozen(value.detach().contiguous()))
        if "bias" not in parameters:
            self.register_parameter("bias", None)


def entries(module: nn.Module) -> dict[str, Tensor]:
    """The state dict of a float copy, as the float model has it."""
    state = dict(module.state_dict())
    for path, inner in module.named_modules():
        if isinstance(inner, FloatLayer) and inner.transposed:
            key = f"{path}.weight".lstrip(".")
            state[key] = state[key].T.contiguous()
    return state


class Dequantizer:
    def __init__(self, gather: Gather, base: nn.Module) -> None:
        self._gather, self._dtype = gather, _float_dtype(base)

    def layer(self, layer: Layer) -> nn.Module:
        return self._gather.ranks.each(self._dequantize, self._gather.unpacked(layer))

    def copy(self, module: nn.Module) -> nn.Module:
        """`module` and all below it."""
        return self._gather.copy(module, self.layer, self._parameters)

    def _parameters(self, module: nn.Module) -> dict[str, Tensor]:
        return {name: _frozen(tensor) for name, tensor in self._gather.tensors(module).items()}

    def _dequantize(self, unpacked: Unpacked) -> FloatLayer:
        with unpacked.restored() as module:
            floats = unpacked.layer.backend.dequantize(module, unpacked.layer.label, self._dtype)
            # transformers gives bitsandbytes the transpose of GPT-2's Conv1D weights.
            source = getattr(getattr(module, "source_cls", None), "__name__", "")
            return FloatLayer(floats, transposed=source == "Conv1D")


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _float_dtype(model: nn.Module) -> torch.dtype:
    """For the formats that do not record which dtype they were quantized from."""
    configured = getattr(getattr(model, "config", None), "dtype", None)
    if isinstance(configured, torch.dtype):
        return configured
    floats = [p for p in model.parameters() if p.dtype in FLOATS]
    votes = Counter(p.dtype for p in [p for p in floats if not p.requires_grad] or floats)
    return votes.most_common(1)[0][0] if votes else torch.float32
