"""The project's own row-scaled int8 and fp8 tensor."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe


def quantize(model: nn.Module, kind: Any, **options: Any) -> nn.Module:
    from qfsdp_matrix.native import quantize_

    quantize_(model, kind, **options)
    return model


def transformers_config(kind: Any) -> Any:
    from qfsdp_matrix.native.hugging_face import NativeConfig

    return NativeConfig(kind)


class Native(BuiltIn):
    name = "native"
    modules = ("qfsdp_matrix.native",)
    recipes = (
        Recipe("int8", experts=True),
        Recipe("fp8", experts=True),
        Recipe("int8_training", trainable=True, saves_memory=False, experts=True),
        Recipe("fp8_training", trainable=True, saves_memory=False, experts=True),
    )

    def calls(self, recipe: Recipe) -> Calls:
        kind = recipe.name.removesuffix("_training")
        call = partial(quantize, kind=kind, training=recipe.trainable)
        config = None if recipe.trainable else partial(transformers_config, kind=kind)
        return Calls(call, for_fsdp1=partial(call, for_fsdp1=True), quantization_config=config)

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        return saved.get("kind") if saved.get("quant_method") == "qfsdp_native" else None
