"""The checkpoints that transformers loads by itself: block FP8, and gpt-oss's MXFP4."""
# mypy: no-warn-return-any

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe, Unsupported

FP8_KERNELS = (8, 9)


def fp8_config() -> Any:
    from transformers import FineGrainedFP8Config

    return FineGrainedFP8Config()


def swap_linears(model: nn.Module) -> nn.Module:
    from transformers.integrations import finegrained_fp8 as fp8

    if isinstance(model, nn.Linear):
        quantize = fp8.Fp8Quantize(SimpleNamespace(quantization_config=fp8_config()))
        state = quantize.convert({"layer.weight": model.weight.data})
        if len(state) == 1:  # its sizes do not divide into blocks
            return model
        layer = fp8.FP8Linear(model.in_features, model.out_features, block_size=(128, 128))
        for name, value in state.items():
            setattr(layer, name.removeprefix("layer."), nn.Parameter(value, requires_grad=False))
        layer.bias = model.bias
        return layer
    for name, child in model.named_children():
        setattr(model, name, swap_linears(child))
    return model


def quantize_after_shard(model: nn.Module) -> nn.Module:
    raise Unsupported("a published checkpoint is quantized already")


def emulate_the_kernel(device: str) -> None:
    """Without a fit GPU, transformers would dequantize the model. Activations stay float here."""
    from transformers.integrations import finegrained_fp8 as fp8
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    def matmul(x: Any, weight: Any, scale: Any, block: Any, dtype: Any, **_: Any) -> Any:
        return x @ fp8._dequantize_fp8_weight(weight, scale, block, dtype).T

    def grouped_matmul(x: Any, weight: Any, scale: Any, **groups: Any) -> Any:
        parts = zip(x.split(groups["tokens_per_expert"].int().tolist()), weight, scale, strict=True)
        return torch.cat([matmul(*part, groups["block_size"], x.dtype) for part in parts])

    if device == "cpu" or torch.cuda.get_device_capability() < FP8_KERNELS:
        kernels = SimpleNamespace(matmul=matmul, grouped_matmul=grouped_matmul)
        fp8.load_finegrained_fp8_kernel = lambda: kernels
        FineGrainedFP8HfQuantizer.validate_environment = lambda *args, **kwargs: None


def _write(model: Any, state: dict[str, Any], config: dict[str, Any], folder: Path) -> None:
    from safetensors.torch import save_file

    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    stored = {key: value.contiguous().cpu().clone() for key, value in state.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def write_fp8(model: Any, folder: Path) -> None:
    """As Qwen's are, with each expert's matrices under names of their own."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantize = Fp8Quantize(SimpleNamespace(quantization_config=fp8_config()))
    state = dict(revert_weight_conversion(model, model.state_dict()))
    state |= quantize.convert({key: state[key] for key in state if key.endswith("_proj.weight")})
    _write(model, state, fp8_config().to_dict(), folder)


def to_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Blocks and scales, as gpt-oss's files have them. transformers' own call needs Triton."""
    from transformers.integrations.mxfp4 import FP4_VALUES

    values = weight.float().mT.unflatten(-1, (-1, 32))
    largest = values.abs().amax(-1, keepdim=True).clamp(min=2**-100)
    exponents = (largest / max(FP4_VALUES)).log2().ceil()
    scaled, levels = values / exponents.exp2(), values.new_tensor(FP4_VALUES[:8])
    nearest = torch.bucketize(scaled.abs().contiguous(), (levels[1:] + levels[:-1]) / 2)
    codes = (nearest + 8 * (scaled < 0)).byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte()


def write_mxfp4(model: Any, folder: Path) -> None:
    state = {}
    for key, value in model.state_dict().items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            state[f"{key}_blocks"], state[f"{key}_scales"] = to_mxfp4(value)
        else:
            state[key] = value
    _write(model, state, {"quant_method": "mxfp4"}, folder)


class Transformers(BuiltIn):
    name = "transformers"
    packages = ("transformers", "accelerate")
    modules = ("transformers.integrations.finegrained_fp8",)
    on_request = True
    recipes = (
        Recipe("fp8", weight="packed", published=True, emulated_below=FP8_KERNELS),
        Recipe(
            "mxfp4", weight="packed", published=True, stack="transformers", architecture="gpt_oss"
        ),
    )

    def preload(self, device: str) -> None:
        super().preload(device)
        emulate_the_kernel(device)

    def calls(self, recipe: Recipe) -> Calls:
        if recipe.name == "mxfp4":
            return Calls()
        return Calls(
            swap_linears,
            after_shard=quantize_after_shard,
            quantization_config=fp8_config,
            build=emulate_the_kernel,
        )

    def publish(self, model: nn.Module, recipe: Recipe, folder: Path) -> None:
        {"fp8": write_fp8, "mxfp4": write_mxfp4}[recipe.name](model, folder)

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        method = saved.get("quant_method")
        return method if method in ("fp8", "mxfp4") else None
