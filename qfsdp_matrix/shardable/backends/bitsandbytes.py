"""bitsandbytes: its 4-bit and 8-bit layers, and 4-bit weights behind a parametrization."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..objects import is_a, replaced
from .default import Backend, Forward


def _is_4bit(module: nn.Module) -> bool:
    return is_a(module, "bitsandbytes", "Linear4bit", "Embedding4bit")


def _is_8bit(module: nn.Module) -> bool:
    return is_a(module, "bitsandbytes", "Linear8bitLt", "Embedding8bit")


def _parametrized_states(layer: nn.Module) -> dict[str, Any]:
    return {
        name: chain[0].quant_state
        for name, chain in getattr(layer, "parametrizations", {}).items()
        if is_a(chain[0], "bitsandbytes", "Bnb4bitParametrization")
    }


def disable_repacking_(model: nn.Module) -> None:
    """Keep the layers of `model` from rewriting their weights in place, as `prepare_` does.

    bitsandbytes does so in eval mode on a CPU with AVX512-BF16, and then gives other numbers.
    Call this on an unprepared model that is to match a prepared one bit for bit.
    """
    for module in model.modules():
        if _is_4bit(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


class Bitsandbytes(Backend):
    incidental = (
        "compute_dtype",
        "compute_type_is_set",
        "is_training",
        "support_avx512bf16_for_cpu",
        "threshold",
        "use_pool",
    )

    def claims(self, layer: Any) -> bool:
        return self.is_quantized(layer) or bool(_parametrized_states(layer))

    def is_quantized(self, layer: Any) -> bool:
        return _is_4bit(layer) or _is_8bit(layer)

    def why_not_ready(self, layer: Any) -> str | None:
        if not self.is_quantized(layer):
            return None
        weight = layer.weight
        state = getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None)
        if getattr(weight, "has_fp16_weights", False):
            return "it keeps a trainable float weight. Build it with has_fp16_weights=False"
        if _is_4bit(layer):
            is_float = state is None or not getattr(weight, "bnb_quantized", True)
        else:
            is_float = weight.is_floating_point()
        if is_float:
            return "it has not been quantized yet. Move it to its device, which quantizes it, first"
        if getattr(state, "packing_format_for_cpu", False):
            return (
                "a call in eval mode has repacked its weight for this CPU. Call the model's "
                "state_dict(), which undoes that, first"
            )
        return None

    def normalize_(self, layers: Sequence[Any]) -> None:
        for layer in filter(_is_4bit, layers):
            disable_repacking_(layer)
            state = getattr(layer.weight, "quant_state", None) or layer.quant_state
            layer.quant_state = layer.weight.quant_state = state
        int8 = [layer for layer in layers if is_a(layer, "bitsandbytes", "Linear8bitLt")]
        for layer in int8:
            if layer.weight.SCB is not None:
                layer.state.SCB = layer.weight.SCB
            # A deep copy leaves the codes twice, though the layer only ever needs them once.
            layer.state.CB, layer.state.idx = layer.weight.data, None
        for layer in int8:  # afterwards, as tied layers have one weight
            layer.weight.CB = layer.weight.SCB = None

    def drop_scratch_(self, layer: Any) -> None:
        if is_a(layer, "bitsandbytes", "Linear8bitLt"):
            layer.state.idx = None

    def is_finished(self, value: Any) -> bool:
        if not super().is_finished(value):
            return False
        if is_a(value, "bitsandbytes", "Params4bit"):
            return value.quant_state is not None and value.bnb_quantized
        return not (is_a(value, "bitsandbytes", "Int8Params") and value.is_floating_point())

    def float_codes(self, layer: Any) -> list[Tensor]:
        is_packed = _is_4bit(layer) and getattr(layer.weight, "bnb_quantized", False)
        return [layer.weight] if is_packed and layer.weight.is_floating_point() else []

    def count(self, parameter: Tensor) -> int:
        is_4bit = is_a(parameter, "bitsandbytes", "Params4bit")
        return parameter.nbytes * 2 if is_4bit else parameter.numel()

    def may_wrap_calls(self, layer: Any) -> bool:
        return self.is_quantized(layer) and isinstance(getattr(layer, "bias", None), Tensor)

    def wrap_call(
        self, layer: Any, forward: Forward, args: tuple[Any, ...], is_sharded: bool
    ) -> Forward | None:
        """The forward casts `bias.data`, which would cut it off from FSDP2's later gathers."""
        if not is_sharded:
            return None
        wanted = vars(layer).get("compute_dtype") or (args[0].dtype if args else None)
        would_cast = layer.bias is not None and layer.bias.dtype != wanted
        return partial(_with_a_view_of_the_bias, layer, forward) if would_cast else None

    def finish_loading_(self, layer: Any, state: Mapping[str, Tensor]) -> bool:
        """Its own way ignores 4-bit weights' scales, and refuses an int8 layer that has run."""
        quant_states = _parametrized_states(layer)
        if _is_4bit(layer):
            quant_states["weight"] = layer.weight.quant_state
        for name, quant_state in quant_states.items():
            if quant_state.nested:
                text = state[f"{name}.quant_state.bitsandbytes__{quant_state.quant_type}"]
                offset = json.loads(bytes(text.tolist())).get("nested_offset", 0.0)
                quant_state.offset.fill_(offset)
                quant_state.state2.code.copy_(state[f"{name}.nested_quant_map"])
        return True

    def float_weight(self, layer: Any, label: str, dtype: torch.dtype) -> Tensor:
        from bitsandbytes import functional

        weight: Tensor
        if _is_4bit(layer):
            weight = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        else:
            scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            weight = functional.int8_vectorwise_dequant(layer.weight.data, scales).to(dtype)
        return weight


def _with_a_view_of_the_bias(layer: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with replaced(layer, bias=layer.bias.view_as(layer.bias)):
        return forward(*args, **kwargs)
