"""bitsandbytes: swap each Linear for its own, load the weights, and move it to the device."""
# mypy: no-warn-return-any

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe, Unsupported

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


def swap_linears(model: nn.Module, kind: str, **options: Any) -> nn.Module:
    import bitsandbytes as bnb

    if isinstance(model, nn.Linear):
        shape = model.in_features, model.out_features, model.bias is not None
        layer = getattr(bnb.nn, kind)(*shape, **options).requires_grad_(False)
        for name, parameter in layer.named_parameters():
            parameter.data = model.get_parameter(name).data.to("cpu", copy=True)
        return layer.to(model.weight.device).requires_grad_(False)  # the move is what quantizes
    for name, child in model.named_children():
        setattr(model, name, swap_linears(child, kind, **options))
    return model


def swap_sharded_linears(model: nn.Module, kind: str, dtype: Any, **options: Any) -> nn.Module:
    import bitsandbytes as bnb

    def empty_layer(*shape: Any) -> nn.Module:
        layer = getattr(bnb.nn, kind)(*shape, **options)
        for parameter in layer.parameters():
            parameter.data = parameter.data.to(dtype)
        return layer.requires_grad_(False)

    # Not `copy_weights`, which gives the new layer a float weight that it never quantizes.
    state, device = model.state_dict(), next(model.parameters()).device
    bnb.utils.replace_linear(model, empty_layer)
    model.load_state_dict(state)
    return model.to(device)


def replace_weights(model: nn.Module, **options: Any) -> nn.Module:
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for layer in [layer for layer in model.modules() if isinstance(layer, nn.Linear)]:
        replace_parameter_4bit(layer, "weight", **options)
    return model


def replace_experts(model: nn.Module) -> nn.Module:
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for name in [name for name, weight in model.named_parameters() if weight.ndim == 3]:
        owner, _, attribute = name.rpartition(".")
        replace_parameter_4bit(model.get_submodule(owner), attribute, quant_type="nf4")
    return model


def swap_embeddings(model: nn.Module) -> nn.Module:
    from bitsandbytes.nn import EmbeddingNF4

    for name, old in list(model.named_modules()):
        if isinstance(old, nn.Embedding):
            dtype = old.weight.dtype
            new = EmbeddingNF4(old.num_embeddings, old.embedding_dim, dtype, quant_storage=dtype)
            new.load_state_dict(old.state_dict())
            model.set_submodule(name, new.to(old.weight.device))  # the move is what quantizes
    return model


def swap_sharded_embeddings(model: nn.Module) -> nn.Module:
    raise Unsupported("bitsandbytes documents no way to quantize a sharded embedding")


def transformers_config(**options: Any) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(**options)


def adamw_8bit(parameters: Any, **options: Any) -> Any:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, **options)


def _eight_bits(recipe: Recipe) -> Calls:
    threshold = THRESHOLDS[recipe.name]
    layer: dict[str, Any] = {
        "kind": "Linear8bitLt",
        "has_fp16_weights": False,
        "threshold": threshold,
    }
    return Calls(
        partial(swap_linears, **layer),
        after_shard=partial(swap_sharded_linears, **layer, dtype=getattr(torch, recipe.dtype)),
        quantization_config=partial(
            transformers_config, load_in_8bit=True, llm_int8_threshold=threshold
        ),
    )


def _four_bits(recipe: Recipe) -> Calls:
    (kind, double, storage), dtype = FOUR_BITS[recipe.name], getattr(torch, recipe.dtype)
    form: dict[str, Any] = {"quant_type": kind, "compress_statistics": double}
    layer = {"kind": "Linear4bit", **form, "compute_dtype": dtype}
    after_shard = partial(replace_weights, **form)
    if storage != "uint8":  # that call has no other
        layer["quant_storage"] = getattr(torch, storage)
        after_shard = partial(swap_sharded_linears, **layer, dtype=dtype)
    config = partial(
        transformers_config,
        load_in_4bit=True,
        bnb_4bit_compute_dtype=recipe.dtype,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )
    if recipe.fused_experts:  # transformers does the Linear layers
        return Calls(replace_experts, quantization_config=config)
    return Calls(
        partial(swap_linears, **layer), after_shard=after_shard, quantization_config=config
    )


class Bitsandbytes(BuiltIn):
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
        Recipe("nf4_embedding", weight="packed", dtype="bfloat16", embeddings=True),
    )

    def calls(self, recipe: Recipe) -> Calls:
        if recipe.optimizer_state:
            return Calls(adamw=adamw_8bit)
        if recipe.embeddings:
            return Calls(swap_embeddings, after_shard=swap_sharded_embeddings)
        return _eight_bits(recipe) if recipe.name in THRESHOLDS else _four_bits(recipe)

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
