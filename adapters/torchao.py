"""torchao: `quantize_` with a config, and the entry points of NF4, float8 training and AdamW."""
# mypy: no-warn-return-any

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe

FP8_GPU, MX_GPU = (8, 9), (10, 0)
_INSTALL_MSLK = (
    "PyPI's is an empty placeholder, so run `pip install 'mslk>=1' --index-url INDEX` with the"
    " index for your CUDA from https://github.com/meta-pytorch/MSLK#installation"
)


def has_gpu(capability: tuple[int, int]) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= capability


def quantize(model: nn.Module, config: Any, **options: Any) -> nn.Module:
    from torchao.quantization import quantize_

    parent = nn.Sequential(model)  # a layer is swapped in its parent, so a lone Linear needs one
    quantize_(parent, config(**options))
    return parent[0]


def transformers_config(config: Any, **options: Any) -> Any:
    from transformers import TorchAoConfig

    return TorchAoConfig(config(**options))


def named_config(name: str, **options: Any) -> Any:
    from torchao import quantization

    return getattr(quantization, name)(**options)


def per_group(name: str, **options: Any) -> Any:
    from torchao.quantization import PerGroup

    return named_config(name, granularity=PerGroup(32), **options)


def per_tensor(name: str) -> Any:
    from torchao.quantization import PerTensor

    return named_config(name, granularity=PerTensor())


def mx(elements: torch.dtype) -> Any:
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.quantization.quantize_.common import KernelPreference

    kernels = KernelPreference.AUTO if has_gpu(MX_GPU) else KernelPreference.EMULATED
    return MXDynamicActivationMXWeightConfig(
        activation_dtype=elements, weight_dtype=elements, kernel_preference=kernels
    )


def nvfp4() -> Any:
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

    return NVFP4WeightOnlyConfig()


def mxfp8_training() -> Any:
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe

    kind = "mxfp8_rceil" if has_gpu(MX_GPU) else "mxfp8_emulated_rceil"
    return MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe(kind))


def training_config(name: str) -> Any:
    from torchao.prototype import quantized_training

    return getattr(quantized_training, name)()


def qat(weights: torch.dtype) -> Any:
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    return QATConfig(
        activation_config=IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
        weight_config=IntxFakeQuantizeConfig(weights, group_size=32),
        step="prepare",
    )


def nf4(model: nn.Module) -> nn.Module:
    try:
        from torchao.quantization import to_nf4
    except ImportError:  # before 0.18
        from torchao.dtypes import to_nf4

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            weight = to_nf4(layer.weight, block_size=64, scaler_block_size=64)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def float8_training(model: nn.Module, recipe: str, **options: bool) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    config = replace(config, emulate=not has_gpu(FP8_GPU), **options)
    return convert_to_float8_training(model, config=config)


def precompute_float8_scales(model: nn.Module) -> None:
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)


def precompute_bitnet_scales(model: nn.Module) -> None:
    from torchao.prototype.quantized_training import precompute_bitnet_scale_for_fsdp

    precompute_bitnet_scale_for_fsdp(model)


def low_bit_optimizer(parameters: Any, name: str, **options: Any) -> Any:
    from torchao import optim

    optimizer = getattr(optim, name)(parameters, **options)
    if not torch.cuda.is_available():
        # It compiles its step for each shape, which takes minutes on a CPU.
        optimizer.step = torch.compiler.set_stance("force_eager")(optimizer.step)
    return optimizer


def _frozen(config: Any = named_config, **options: Any) -> Calls:
    return Calls(
        partial(quantize, config=config, **options),
        quantization_config=partial(transformers_config, config=config, **options),
    )


def _quantized_training(name: str, after_step: Any = None) -> Calls:
    # Of torch's adaptive optimizers, torchao vouches only for Adam here. These tensors have no
    # foreach ops, which are the default on CUDA.
    return Calls(
        partial(quantize, config=training_config, name=name),
        sgd=partial(torch.optim.SGD, foreach=False),
        adamw=partial(torch.optim.Adam, foreach=False),
        after_step=after_step,
    )


_INT4 = torch.int4  # type: ignore[attr-defined]
_NF4_VALUES = "get_original_weight"
# The class of a recipe's config, which is also its name in a checkpoint.
CONFIGS = {
    "int8_weight_only": "Int8WeightOnlyConfig",
    "int8_dynamic": "Int8DynamicActivationInt8WeightConfig",
    "float8_weight_only": "Float8WeightOnlyConfig",
    "float8_dynamic": "Float8DynamicActivationFloat8WeightConfig",
    "int4_weight_only": "Int4WeightOnlyConfig",
    "intx_weight_only": "IntxWeightOnlyConfig",
}
CALLS = {recipe: _frozen(name=name) for recipe, name in CONFIGS.items()} | {
    "int8_per_group": _frozen(per_group, name="Int8WeightOnlyConfig"),
    "int8_per_tensor": _frozen(per_tensor, name="Int8WeightOnlyConfig"),
    "float8_per_group": _frozen(per_group, name="Float8WeightOnlyConfig"),
    "float8_per_tensor": _frozen(per_tensor, name="Float8WeightOnlyConfig"),
    "intx_weight_only": _frozen(per_group, name="IntxWeightOnlyConfig", weight_dtype=_INT4),
    "int4_tile_packed": _frozen(
        name="Int4WeightOnlyConfig", int4_packing_format="tile_packed_to_4d"
    ),
    "mxfp8": _frozen(mx, elements=torch.float8_e4m3fn),
    "mxfp4": _frozen(mx, elements=torch.float4_e2m1fn_x2),
    "nvfp4": _frozen(nvfp4),
    "nf4": Calls(nf4, dequantize=_NF4_VALUES),
    "float8_training": Calls(partial(float8_training, recipe="tensorwise")),
    "float8_rowwise_training": Calls(partial(float8_training, recipe="rowwise")),
    "float8_all_gather": Calls(
        partial(float8_training, recipe="tensorwise", enable_fsdp_float8_all_gather=True),
        after_step=precompute_float8_scales,
    ),
    "int8_training": _quantized_training("int8_weight_only_quantized_training"),
    "int8_mixed_precision": _quantized_training("Int8MixedPrecisionTrainingConfig"),
    "bitnet_training": _quantized_training("bitnet_training", precompute_bitnet_scales),
    "mxfp8_training": Calls(partial(quantize, config=mxfp8_training)),
    "qat": Calls(partial(quantize, config=qat, weights=_INT4)),
    "adamw_8bit": Calls(adamw=partial(low_bit_optimizer, name="AdamW8bit")),
    "adamw_4bit": Calls(adamw=partial(low_bit_optimizer, name="AdamW4bit")),
    "adamw_fp8": Calls(adamw=partial(low_bit_optimizer, name="AdamWFp8")),
}

_trains = partial(Recipe, trainable=True, saves_memory=False)
_bfloat16 = partial(Recipe, dtype="bfloat16")
_optimizer = partial(
    Recipe,
    trainable=True,
    quantizes=False,
    weight="float",
    optimizer_state=True,
    emulated_below=(0, 1),
)


class Torchao(BuiltIn):
    name = "torchao"
    packages = ("torchao",)
    modules = ("torchao.quantization", "torchao.float8", "torchao.prototype.quantized_training")
    recipes = (
        Recipe("int8_weight_only"),
        Recipe("int8_dynamic"),
        Recipe("float8_weight_only", experts=True),
        Recipe("float8_dynamic", experts=True, dtype="bfloat16", cuda_capability=FP8_GPU),
        _bfloat16(
            "int4_weight_only", cuda_capability=(9, 0), packages=("mslk>=1",), install=_INSTALL_MSLK
        ),
        Recipe("intx_weight_only"),
        Recipe("nf4"),
        _trains("float8_training", weight="float", emulated_below=FP8_GPU),
        _trains("float8_all_gather", emulated_below=FP8_GPU),
        Recipe("int8_training", trainable=True),
        _trains("qat", weight="float"),
        _trains(
            "float8_rowwise_training",
            weight="float",
            dtype="bfloat16",
            emulated_below=FP8_GPU,
        ),
        _trains("int8_mixed_precision"),
        # In float32, the last bit of its scale follows the sharding, and flips roundings.
        _trains("bitnet_training", dtype="bfloat16"),
        _trains(
            "mxfp8_training",
            dtype="bfloat16",
            emulated_below=MX_GPU,
            packages=("torchao>=0.17",),
        ),
        _bfloat16("mxfp8", emulated_below=MX_GPU),
        _bfloat16("mxfp4", emulated_below=MX_GPU),
        _bfloat16("nvfp4"),
        _bfloat16("int4_tile_packed", cuda_capability=(8, 0)),
        Recipe("int8_per_group"),
        Recipe("int8_per_tensor"),
        Recipe("float8_per_group"),
        Recipe("float8_per_tensor"),
        _optimizer("adamw_8bit"),
        _optimizer("adamw_4bit"),
        _optimizer("adamw_fp8"),
    )

    def calls(self, recipe: Recipe) -> Calls:
        return CALLS[recipe.name]

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        match saved:
            case {"quant_method": "torchao", "quant_type": {"default": {"_type": str(kind)}}}:
                return next((name for name, known in CONFIGS.items() if known == kind), None)
        return None

    def dequantize(self, weight: torch.Tensor) -> torch.Tensor | None:
        if hasattr(weight, _NF4_VALUES):
            return getattr(weight, _NF4_VALUES)()
        return super().dequantize(weight)
