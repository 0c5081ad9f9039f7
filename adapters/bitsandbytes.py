"""bitsandbytes: swap each Linear for its own, load the weights, and move it to the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qfsdp_matrix import Adapter, Calibrate, Recipe, Unsupported

if TYPE_CHECKING:
    from torch import nn


def _quantized(linear: nn.Linear, recipe: Recipe) -> nn.Module:
    import bitsandbytes as bnb
    import torch

    dtype = getattr(torch, recipe.dtype)
    shape = linear.in_features, linear.out_features, linear.bias is not None
    layer: nn.Linear
    if recipe.name == "int8":
        layer = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(
            *shape,
            compute_dtype=dtype,
            quant_type="fp4" if recipe.name == "fp4" else "nf4",
            compress_statistics=recipe.name == "nf4_double_quant",
            quant_storage=torch.bfloat16 if recipe.name == "nf4_bf16_storage" else torch.uint8,
        )
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    layer.load_state_dict(linear.state_dict())
    # The move is what quantizes. The layer it replaces was frozen.
    return layer.to(linear.weight.device).requires_grad_(False)


class Bitsandbytes(Adapter):
    name = "bitsandbytes"
    packages = modules = ("bitsandbytes",)
    recipes = (
        Recipe("int8", weight="packed"),
        Recipe("nf4", weight="packed"),
        Recipe("nf4_bf16_storage", weight="packed", dtype="bfloat16"),
        Recipe("nf4_double_quant", weight="packed"),
        Recipe("fp4", weight="packed"),
    )

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from torch import nn

        if isinstance(model, nn.Linear):
            return _quantized(model, recipe)
        for name, child in model.named_children():
            setattr(model, name, self.quantize_before_shard(child, recipe, calibrate))
        return model

    def quantize_after_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        raise Unsupported(
            "bitsandbytes quantizes whole weights as they are loaded, and documents no way to"
            " quantize a sharded model"
        )
