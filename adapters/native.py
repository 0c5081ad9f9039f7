"""The project's own row-scaled int8 and fp8 tensor."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe


def _format(recipe: Recipe) -> Literal["int8", "fp8"]:
    return "fp8" if recipe.name.startswith("fp8") else "int8"


def _quantize(model: nn.Module, recipe: Recipe, for_fsdp1: bool) -> nn.Module:
    from qfsdp_matrix.native import quantize_

    quantize_(model, _format(recipe), training=recipe.trainable, for_fsdp1=for_fsdp1)
    return model


class Native(Adapter):
    name = "native"
    modules = ("qfsdp_matrix.native",)
    recipes = (
        Recipe("int8", experts=True),
        Recipe("fp8", experts=True),
        Recipe("int8_training", trainable=True, saves_memory=False, experts=True),
        Recipe("fp8_training", trainable=True, saves_memory=False, experts=True),
    )

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        return _quantize(model, recipe, for_fsdp1=False)

    quantize_after_shard = quantize_before_shard

    def quantize_for_fsdp1(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        return _quantize(model, recipe, for_fsdp1=True)

    def quantization_config(self, recipe: Recipe) -> Any:
        if recipe.trainable:
            return None
        from qfsdp_matrix.native.hugging_face import NativeConfig

        return NativeConfig(_format(recipe))

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        return saved.get("kind") if saved.get("quant_method") == "qfsdp_native" else None
