"""compressed-tensors, the format of llm-compressor's checkpoints, which transformers loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe

_PRESETS = {"w4a16": "W4A16", "w8a8": "W8A8", "fp8_dynamic": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}


@torch.no_grad()
def _set_scales(layer: Any) -> None:
    """From the weight's range, as llm-compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings, weight = layer.quantization_scheme.weights, layer.weight
    whole = getattr(layer, "weight_global_scale", None)
    if whole is not None:
        whole.copy_(generate_gparam(weight.min(), weight.max()))
    groups = weight.view(*layer.weight_scale.shape, -1)
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, whole)
    layer.weight_scale.copy_(scale)
    layer.weight_zero_point.copy_(zero)


def _unfuse_experts(model: Any) -> None:
    """A checkpoint has a Linear for each expert's matrices, where transformers fuses them."""
    for path, fused in list(model.named_modules()):
        if path.endswith(".experts"):
            experts = nn.ModuleList()
            for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
                names = "gate_proj", "up_proj", "down_proj"
                layers = map(_linear, (*gate_up.chunk(2), down))
                experts.append(nn.ModuleDict(zip(names, layers, strict=True)))  # type: ignore[arg-type]
            model.set_submodule(path, experts)


def _linear(weight: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    return layer


def write(model: Any, preset: Any, folder: Path, group_size: int | None = None) -> None:
    """`preset` is the name of one of the library's schemes, and quantizes all but the head."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    _unfuse_experts(model)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    if group_size:
        config.config_groups[preset].weights.group_size = group_size
    apply_quantization_config(model, config, show_progress=False)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            _set_scales(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
    compressor.update_config(str(folder))


def _kind(group: Mapping[str, Any]) -> str | None:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    return {
        ("int", 4, None): "w4a16",
        ("int", 8, 8): "w8a8",
        ("float", 8, 8): "fp8_dynamic" if inputs.get("dynamic") else None,
        ("float", 4, None): "nvfp4" if weights.get("group_size") == 16 else None,
    }.get((weights.get("type", ""), weights.get("num_bits", 0), inputs.get("num_bits")))


class CompressedTensors(BuiltIn):
    name = "compressed_tensors"
    packages = ("compressed-tensors", "transformers", "accelerate")
    modules = ("compressed_tensors.compressors",)
    on_request = True
    recipes = tuple(
        Recipe(name, weight="packed", published=True, stack="transformers") for name in _PRESETS
    )

    def calls(self, recipe: Recipe) -> Calls:
        return Calls()

    def publish(self, model: nn.Module, recipe: Recipe, folder: Path) -> None:
        write(model, _PRESETS[recipe.name], folder)

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        if saved.get("quant_method") != "compressed-tensors":
            return None
        kinds = set(map(_kind, (saved.get("config_groups") or {}).values()))
        return kinds.pop() if len(kinds) == 1 else None
