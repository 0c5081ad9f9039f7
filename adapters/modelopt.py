"""NVIDIA Model Optimizer: `mtq.quantize` simulates a format, and `mtq.compress` stores it."""

import copy
import fcntl
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe

CONFIGS = {
    "int8": "INT8_DEFAULT_CFG",
    "int8_smoothquant": "INT8_SMOOTHQUANT_CFG",
    "int4_blockwise": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
    "int4_awq": "INT4_AWQ_CFG",
    "fp8": "FP8_DEFAULT_CFG",
    "nvfp4": "NVFP4_DEFAULT_CFG",
    "int8_compressed": "INT8_DEFAULT_CFG",
    "int4_compressed": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
    "fp8_compressed": "FP8_DEFAULT_CFG",
    "fp8_per_channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8_blockwise": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "mxfp8": "MXFP8_DEFAULT_CFG",
    "mxfp4": "MXFP4_DEFAULT_CFG",
    "w4a8_awq": "W4A8_AWQ_BETA_CFG",
}
# These run only on a GPU, through an extension. From 8.9 on, NVFP4 has a Triton kernel instead.
_NVCC_BELOW = {"nvfp4": (8, 9), "mxfp8": (99, 0), "mxfp4": (99, 0)}


def _recipe(name: str) -> Recipe:
    if name.endswith("_compressed"):
        return Recipe(name, weight="packed")
    return Recipe(
        name,
        trainable=True,
        saves_memory=False,
        weight="float",
        cuda_capability=(8, 0) if name in _NVCC_BELOW else None,
        nvcc_below=_NVCC_BELOW.get(name),
    )


def _set_parallel_state(model: nn.Module) -> None:
    """Name each tensor-parallel layer's groups. Otherwise modelopt takes every rank for data."""
    from modelopt.torch.utils.distributed import ParallelState

    for layer in model.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        mesh = getattr(weight, "device_mesh", None)
        if mesh and "tp" in (mesh.mesh_dim_names or ()) and hasattr(layer, "parallel_state"):
            data = mesh.get_group("dp") if mesh.ndim > 1 else -1
            layer.parallel_state = ParallelState(data, mesh.get_group("tp"))


def _build_extensions() -> None:
    """Otherwise the first forward compiles them, for minutes, and looks like a hang.

    A build that was killed leaves torch's lock file behind, and the next would wait for ever. So
    we build in a folder of our own, and take turns by a lock that ends with its process.
    """
    from modelopt.torch.quantization import extensions
    from torch.utils.cpp_extension import get_default_build_root

    root = os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()
    folder = Path(root, f"qfsdp-{sys.implementation.cache_tag}-torch-{torch.__version__}")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    with open(folder / "turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for lock in folder.glob("*/lock"):
            lock.unlink()
        extensions.get_cuda_ext()
        extensions.get_cuda_ext_fp8()
        extensions.get_cuda_ext_mx()


class Modelopt(Adapter):
    name = "modelopt"
    packages = ("nvidia-modelopt",)
    modules = ("modelopt.torch.quantization",)
    recipes = tuple(map(_recipe, CONFIGS))

    def preload(self, device: str) -> None:
        super().preload(device)
        if device == "cuda":
            _build_extensions()

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        import modelopt.torch.quantization as mtq

        def loop(converted: nn.Module) -> None:
            _set_parallel_state(converted)
            calibrate(converted)

        model = mtq.quantize(model, copy.deepcopy(getattr(mtq, CONFIGS[recipe.name])), loop)
        if recipe.weight == "packed":
            mtq.compress(model)
        return model

    quantize_after_shard = quantize_before_shard

    def structure(self, model: nn.Module, recipe: Recipe) -> Any:
        import modelopt.torch.opt as mto

        return mto.modelopt_state(model)

    def restore(self, model: nn.Module, recipe: Recipe, structure: Any) -> nn.Module:
        import modelopt.torch.opt as mto

        restored: nn.Module = mto.restore_from_modelopt_state(model, structure)
        return restored
