"""torchao: `quantize_` with a config, and the entry points of NF4 and float8 training."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qfsdp_matrix import Adapter, Calibrate, Recipe

if TYPE_CHECKING:
    import torch
    from torch import nn

_FP8_GPU = (8, 9)


def _config(name: str) -> Any:
    import torch
    import torchao.quantization as q
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    int4 = torch.int4  # type: ignore[attr-defined]
    configs: dict[str, Callable[[], Any]] = {
        "int8_weight_only": q.Int8WeightOnlyConfig,
        "int8_dynamic": q.Int8DynamicActivationInt8WeightConfig,
        "float8_weight_only": q.Float8WeightOnlyConfig,
        "float8_dynamic": q.Float8DynamicActivationFloat8WeightConfig,
        "int4_weight_only": q.Int4WeightOnlyConfig,
        "intx_weight_only": lambda: q.IntxWeightOnlyConfig(
            weight_dtype=int4, granularity=q.PerGroup(32)
        ),
        "int8_training": int8_weight_only_quantized_training,
        "qat": lambda: QATConfig(
            activation_config=IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
            weight_config=IntxFakeQuantizeConfig(int4, group_size=32),
            step="prepare",
        ),
    }
    return configs[name]()


def _nf4(model: nn.Module) -> nn.Module:
    import torchao.dtypes
    import torchao.quantization
    from torch import nn

    # Releases keep it in one or the other.
    to_nf4 = getattr(torchao.quantization, "to_nf4", None) or torchao.dtypes.to_nf4
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            weight = to_nf4(layer.weight, block_size=64, scaler_block_size=64)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def _float8_training(model: nn.Module, all_gather: bool) -> nn.Module:
    import torch
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    hardware = torch.cuda.is_available() and torch.cuda.get_device_capability() >= _FP8_GPU
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=all_gather, emulate=not hardware)
    converted: nn.Module = convert_to_float8_training(model, config=config)
    return converted


class Torchao(Adapter):
    name = "torchao"
    packages = ("torchao",)
    modules = ("torchao.quantization", "torchao.float8", "torchao.prototype.quantized_training")
    recipes = (
        Recipe("int8_weight_only"),
        Recipe("int8_dynamic"),
        Recipe("float8_weight_only", experts=True),
        Recipe("float8_dynamic", experts=True, dtype="bfloat16", cuda_capability=_FP8_GPU),
        Recipe("int4_weight_only", dtype="bfloat16", cuda_capability=(9, 0), packages=("mslk",)),
        Recipe("intx_weight_only"),
        Recipe("nf4"),
        Recipe("float8_training", trainable=True, saves_memory=False, weight="float"),
        Recipe("float8_all_gather", trainable=True, saves_memory=False),
        Recipe("int8_training", trainable=True),
        Recipe("qat", trainable=True, saves_memory=False, weight="float"),
    )

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from torch import nn
        from torchao.quantization import quantize_

        if recipe.name == "nf4":
            return _nf4(model)
        if recipe.name in ("float8_training", "float8_all_gather"):
            return _float8_training(model, all_gather=recipe.name == "float8_all_gather")
        # quantize_ swaps a layer in its parent and returns nothing, so a lone Linear needs one.
        parent = nn.Sequential(model)
        quantize_(parent, _config(recipe.name))
        return parent[0]

    quantize_after_shard = quantize_before_shard

    def dequantize(self, weight: torch.Tensor) -> torch.Tensor | None:
        if hasattr(weight, "get_original_weight"):  # NF4's name for it
            values: torch.Tensor = weight.get_original_weight()
            return values
        return super().dequantize(weight)

    def after_step(self, model: nn.Module, recipe: Recipe) -> None:
        if recipe.name == "float8_all_gather":
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(model)

    def optimizer(self, kind: str, recipe: Recipe) -> Callable[..., Any]:
        # Of torch's own adaptive optimizers, torchao's quantized training supports only Adam.
        adam = (kind, recipe.name) == ("AdamW", "int8_training")
        return super().optimizer("Adam" if adam else kind, recipe)
