"""torchao: `quantize_` with a config, and the entry points of NF4, float8 training and AdamW."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe

_ANY_GPU, _FP8_GPU, _MX_GPU = (0, 0), (8, 9), (10, 0)
FLOAT8_TRAINING = ("float8_training", "float8_all_gather", "float8_rowwise_training")
QUANTIZED_TRAINING = ("int8_training", "int8_mixed_precision", "bitnet_training")
# The class of a recipe's config, which is also its name in a checkpoint.
CONFIGS = {
    "int8_weight_only": "Int8WeightOnlyConfig",
    "int8_dynamic": "Int8DynamicActivationInt8WeightConfig",
    "float8_weight_only": "Float8WeightOnlyConfig",
    "float8_dynamic": "Float8DynamicActivationFloat8WeightConfig",
    "int4_weight_only": "Int4WeightOnlyConfig",
    "intx_weight_only": "IntxWeightOnlyConfig",
}
_INSTALL_MSLK = (
    "PyPI's is an empty placeholder, so run `pip install 'mslk>=1' --index-url INDEX` with the"
    " index for your CUDA from https://github.com/meta-pytorch/MSLK#installation"
)


def _has_gpu(capability: tuple[int, int]) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= capability


def _mx(elements: torch.dtype) -> Any:
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.quantization.quantize_.common import KernelPreference

    kernels = KernelPreference.AUTO if _has_gpu(_MX_GPU) else KernelPreference.EMULATED
    return MXDynamicActivationMXWeightConfig(
        activation_dtype=elements, weight_dtype=elements, kernel_preference=kernels
    )


def _mxfp8_training() -> Any:
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe

    kind = "mxfp8_rceil" if _has_gpu(_MX_GPU) else "mxfp8_emulated_rceil"
    return MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe(kind))


def _nvfp4() -> Any:
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

    return NVFP4WeightOnlyConfig()


def _config(name: str) -> Any:
    import torchao.quantization as q
    from torchao.prototype import quantized_training
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    int4 = torch.int4  # type: ignore[attr-defined]
    configs: dict[str, Callable[[], Any]] = {
        "int4_tile_packed": lambda: q.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
        "intx_weight_only": lambda: q.IntxWeightOnlyConfig(
            weight_dtype=int4, granularity=q.PerGroup(32)
        ),
        "mxfp8": lambda: _mx(torch.float8_e4m3fn),
        "mxfp4": lambda: _mx(torch.float4_e2m1fn_x2),
        "nvfp4": _nvfp4,
        "int8_training": quantized_training.int8_weight_only_quantized_training,
        "int8_mixed_precision": quantized_training.Int8MixedPrecisionTrainingConfig,
        "bitnet_training": quantized_training.bitnet_training,
        "mxfp8_training": _mxfp8_training,
        "qat": lambda: QATConfig(
            activation_config=IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
            weight_config=IntxFakeQuantizeConfig(int4, group_size=32),
            step="prepare",
        ),
    }
    return configs[name]() if name in configs else getattr(q, CONFIGS[name])()


def _nf4(model: nn.Module) -> nn.Module:
    import torchao.dtypes
    import torchao.quantization

    # Releases keep it in one or the other.
    to_nf4 = getattr(torchao.quantization, "to_nf4", None) or torchao.dtypes.to_nf4
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            weight = to_nf4(layer.weight, block_size=64, scaler_block_size=64)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def _float8_training(model: nn.Module, name: str) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if name == "float8_rowwise_training":
        config = Float8LinearConfig.from_recipe_name("rowwise")
    else:
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=name == "float8_all_gather")
    config = replace(config, emulate=not _has_gpu(_FP8_GPU))
    converted: nn.Module = convert_to_float8_training(model, config=config)
    return converted


def _adamw_8bit(parameters: Any, **options: Any) -> Any:
    from torchao.optim import AdamW8bit

    optimizer = AdamW8bit(parameters, **options)
    if not _has_gpu(_ANY_GPU):
        # It compiles its step for each shape, which takes minutes on a CPU.
        optimizer.step = torch.compiler.set_stance("force_eager")(optimizer.step)
    return optimizer


_trains = partial(Recipe, trainable=True, saves_memory=False)
_bfloat16 = partial(Recipe, dtype="bfloat16")


class Torchao(Adapter):
    name = "torchao"
    packages = ("torchao",)
    modules = ("torchao.quantization", "torchao.float8", "torchao.prototype.quantized_training")
    recipes = (
        Recipe("int8_weight_only"),
        Recipe("int8_dynamic"),
        Recipe("float8_weight_only", experts=True),
        Recipe("float8_dynamic", experts=True, dtype="bfloat16", cuda_capability=_FP8_GPU),
        _bfloat16(
            "int4_weight_only", cuda_capability=(9, 0), packages=("mslk>=1",), install=_INSTALL_MSLK
        ),
        Recipe("intx_weight_only"),
        Recipe("nf4"),
        _trains("float8_training", weight="float", emulated_below=_FP8_GPU),
        _trains("float8_all_gather", emulated_below=_FP8_GPU),
        Recipe("int8_training", trainable=True),
        _trains("qat", weight="float"),
        _trains(
            "float8_rowwise_training",
            weight="float",
            dtype="bfloat16",
            emulated_below=_FP8_GPU,
        ),
        _trains("int8_mixed_precision"),
        # In float32, the last bit of its scale follows the sharding, and flips roundings.
        _trains("bitnet_training", dtype="bfloat16"),
        _trains(
            "mxfp8_training",
            dtype="bfloat16",
            emulated_below=_MX_GPU,
            packages=("torchao>=0.17",),
        ),
        _bfloat16("mxfp8", emulated_below=_MX_GPU),
        _bfloat16("mxfp4", emulated_below=_MX_GPU),
        _bfloat16("nvfp4"),
        _bfloat16("int4_tile_packed", cuda_capability=(8, 0)),
        Recipe(
            "adamw_8bit",
            trainable=True,
            quantizes=False,
            weight="float",
            optimizer_state=True,
            emulated_below=(0, 1),
        ),
    )

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from torchao.quantization import quantize_

        if recipe.optimizer_state:
            return model
        if recipe.name == "nf4":
            return _nf4(model)
        if recipe.name in FLOAT8_TRAINING:
            return _float8_training(model, recipe.name)
        # quantize_ swaps a layer in its parent and returns nothing, so a lone Linear needs one.
        parent = nn.Sequential(model)
        quantize_(parent, _config(recipe.name))
        return parent[0]

    quantize_after_shard = quantize_before_shard

    def quantization_config(self, recipe: Recipe) -> Any:
        if recipe.trainable or recipe.name == "nf4":
            return None
        from transformers import TorchAoConfig

        return TorchAoConfig(_config(recipe.name))

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        match saved:
            case {"quant_method": "torchao", "quant_type": {"default": {"_type": str(kind)}}}:
                return next((name for name, known in CONFIGS.items() if known == kind), None)
        return None

    def dequantize(self, weight: torch.Tensor) -> torch.Tensor | None:
        if hasattr(weight, "get_original_weight"):  # NF4's name for it
            values: torch.Tensor = weight.get_original_weight()
            return values
        return super().dequantize(weight)

    def after_step(self, model: nn.Module, recipe: Recipe) -> None:
        if recipe.name == "float8_all_gather":
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(model)
        elif recipe.name == "bitnet_training":
            from torchao.prototype.quantized_training import precompute_bitnet_scale_for_fsdp

            precompute_bitnet_scale_for_fsdp(model)

    def optimizer(self, kind: str, recipe: Recipe) -> Callable[..., Any]:
        if recipe.optimizer_state and kind == "AdamW":
            return _adamw_8bit
        if recipe.name not in QUANTIZED_TRAINING:
            return super().optimizer(kind, recipe)
        # Of torch's adaptive optimizers, torchao vouches only for Adam here. These tensors have no
        # foreach ops, which are the default on CUDA.
        return partial(super().optimizer(kind.removesuffix("W"), recipe), foreach=False)
