"""transformers' own layers, into which it loads a checkpoint that was published in block FP8."""
# mypy: no-warn-return-any

from collections.abc import Mapping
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

    if device == "cpu" or torch.cuda.get_device_capability() < FP8_KERNELS:
        fp8.load_finegrained_fp8_kernel = lambda: SimpleNamespace(matmul=matmul)
        FineGrainedFP8HfQuantizer.validate_environment = lambda *args, **kwargs: None


class Transformers(BuiltIn):
    name = "transformers"
    packages = ("transformers", "accelerate")
    modules = ("transformers.integrations.finegrained_fp8",)
    on_request = True
    recipes = (Recipe("fp8", weight="packed", published=True, emulated_below=FP8_KERNELS),)

    def preload(self, device: str) -> None:
        super().preload(device)
        emulate_the_kernel(device)

    def calls(self, recipe: Recipe) -> Calls:
        return Calls(
            swap_linears,
            after_shard=quantize_after_shard,
            quantization_config=fp8_config,
            build=emulate_the_kernel,
        )

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        return "fp8" if saved.get("quant_method") == "fp8" else None
