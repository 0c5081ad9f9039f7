"""An adapter's recipe, as the plain functions that the kit takes."""

from collections.abc import Callable

import torch
from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe

from .kit.library import Library, Quantize


def has_fsdp1_call(adapter: Adapter) -> bool:
    return type(adapter).quantize_for_fsdp1 is not Adapter.quantize_for_fsdp1


def library(adapter: Adapter, recipe: Recipe, fsdp: str | None) -> Library:
    """`fsdp` is None where the model is never sharded."""

    def bound(method: Callable[[nn.Module, Recipe, Calibrate], nn.Module]) -> Quantize:
        def quantize(model: nn.Module, calibrate: Calibrate) -> nn.Module:
            made = method(model, recipe, calibrate)
            if not isinstance(made, nn.Module):
                raise TypeError(f"the adapter must return the model, and it returned {made!r}")
            return made

        return quantize

    has_structure = type(adapter).structure is not Adapter.structure
    return Library(
        bound(adapter.quantize_for_fsdp1 if fsdp == "fsdp1" else adapter.quantize_before_shard),
        bound(adapter.quantize_before_shard if fsdp is None else adapter.quantize_after_shard),
        adapter.dequantize,
        lambda kind: adapter.optimizer(kind, recipe),
        lambda model: adapter.after_step(model, recipe),
        lambda: adapter.quantization_config(recipe),
        (lambda model: adapter.structure(model, recipe)) if has_structure else None,
        lambda model, structure: adapter.restore(model, recipe, structure),
        trainable=recipe.trainable,
        saves_memory=recipe.saves_memory,
        quantizes=recipe.quantizes,
        dtype=getattr(torch, recipe.dtype),
        packed=recipe.weight == "packed",
        experts=recipe.experts,
        fused_experts=recipe.fused_experts,
        optimizer_state=recipe.optimizer_state,
    )
