"""bitsandbytes: swap each Linear for its own, load the weights, and move it to the device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe

# The magnitude above which an input's column is computed in float. 0 turns that off.
THRESHOLDS = {"int8": 0.0, "int8_outliers": 6.0}
# The format, double quantization, and the dtype that holds the codes.
FOUR_BITS = {
    "nf4": ("nf4", False, "uint8"),
    "nf4_bf16_storage": ("nf4", False, "bfloat16"),
    "nf4_double_quant": ("nf4", True, "uint8"),
    "fp4": ("fp4", False, "uint8"),
    "qlora": ("nf4", True, "bfloat16"),
    "nf4_experts": ("nf4", False, "uint8"),
}


def _empty_layer(recipe: Recipe, *shape: Any) -> nn.Module:
    """Takes Linear's arguments. It is frozen, as the layer that it replaces was."""
    import bitsandbytes as bnb

    dtype = getattr(torch, recipe.dtype)
    layer: nn.Linear
    if recipe.name in THRESHOLDS:
        threshold = THRESHOLDS[recipe.name]
        layer = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False, threshold=threshold)
    else:
        kind, double, storage = FOUR_BITS[recipe.name]
        layer = bnb.nn.Linear4bit(
            *shape,
            compute_dtype=dtype,
            quant_type=kind,
            compress_statistics=double,
            quant_storage=getattr(torch, storage),
        )
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    return layer.requires_grad_(False)


def _quantized(linear: nn.Linear, recipe: Recipe) -> nn.Module:
    layer = _empty_layer(recipe, linear.in_features, linear.out_features, linear.bias is not None)
    layer.load_state_dict(linear.state_dict())
    return layer.to(linear.weight.device).requires_grad_(False)  # the move is what quantizes


def _quantize_experts(model: nn.Module) -> nn.Module:
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for name in [name for name, weight in model.named_parameters() if weight.ndim == 3]:
        owner, _, attribute = name.rpartition(".")
        replace_parameter_4bit(model.get_submodule(owner), attribute, quant_type="nf4")
    return model


class Bitsandbytes(Adapter):
    name = "bitsandbytes"
    packages = modules = ("bitsandbytes",)
    recipes = (
        Recipe("int8", weight="packed"),
        Recipe("nf4", weight="packed"),
        Recipe("nf4_bf16_storage", weight="packed", dtype="bfloat16"),
        Recipe("nf4_double_quant", weight="packed"),
        Recipe("fp4", weight="packed"),
        Recipe("qlora", weight="packed", dtype="bfloat16"),
        Recipe("int8_outliers", weight="packed"),
        Recipe(
            "adamw_8bit",
            trainable=True,
            quantizes=False,
            weight="float",
            optimizer_state=True,
        ),
        Recipe("nf4_experts", weight="packed", fused_experts=True),
    )

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        if recipe.optimizer_state:
            return model
        if recipe.fused_experts and hasattr(model, "config"):  # transformers did the Linear layers
            return _quantize_experts(model)
        if isinstance(model, nn.Linear):
            return _quantized(model, recipe)
        for name, child in model.named_children():
            setattr(model, name, self.quantize_before_shard(child, recipe, calibrate))
        return model

    def quantize_after_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from bitsandbytes.nn.parametrize import replace_parameter_4bit
        from bitsandbytes.utils import replace_linear

        if recipe.optimizer_state:
            return model
        kind, double, storage = FOUR_BITS.get(recipe.name, ("", False, ""))
        if storage == "uint8":  # this call has no other
            for layer in [layer for layer in model.modules() if isinstance(layer, nn.Linear)]:
                replace_parameter_4bit(layer, "weight", compress_statistics=double, quant_type=kind)
            return model
        # Not `copy_weights`, which gives the new layer a float weight that it never quantizes.
        state, device = model.state_dict(), next(model.parameters()).device
        replace_linear(model, partial(_empty_layer, recipe))
        model.load_state_dict(state)
        return model.to(device)

    def quantization_config(self, recipe: Recipe) -> Any:
        if recipe.optimizer_state:
            return None
        from transformers import BitsAndBytesConfig

        if recipe.name in THRESHOLDS:
            threshold = THRESHOLDS[recipe.name]
            return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
        kind, double, storage = FOUR_BITS[recipe.name]
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_compute_dtype=recipe.dtype,
            bnb_4bit_quant_type=kind,
            bnb_4bit_use_double_quant=double,
            bnb_4bit_quant_storage=storage,
        )

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        if saved.get("load_in_8bit"):
            return "int8_outliers" if saved.get("llm_int8_threshold", 6.0) else "int8"
        if not saved.get("load_in_4bit"):
            return None
        form = (
            saved.get("bnb_4bit_quant_type", "fp4"),
            saved.get("bnb_4bit_use_double_quant", False),
            saved.get("bnb_4bit_quant_storage", "uint8"),
        )
        return next((name for name, known in FOUR_BITS.items() if known == form), None)

    def optimizer(self, kind: str, recipe: Recipe) -> Callable[..., Any]:
        if recipe.optimizer_state and kind == "AdamW":
            import bitsandbytes as bnb

            return bnb.optim.AdamW8bit  # type: ignore[no-any-return]
        return super().optimizer(kind, recipe)
