"""NVIDIA Model Optimizer: `mtq.quantize` simulates a format, and `mtq.compress` stores it."""
# mypy: no-warn-return-any

import copy
import fcntl
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe, Unsupported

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


def quantize(model: nn.Module, calibrate: Any, preset: str) -> nn.Module:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.utils.distributed import ParallelState

    def forward_loop(converted: nn.Module) -> None:
        # Name each tensor-parallel layer's groups. Otherwise modelopt takes every rank for data.
        for layer in converted.modules():
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            mesh = getattr(weight, "device_mesh", None)
            if mesh and "tp" in (mesh.mesh_dim_names or ()) and hasattr(layer, "parallel_state"):
                data = mesh.get_group("dp") if mesh.ndim > 1 else -1
                layer.parallel_state = ParallelState(data, mesh.get_group("tp"))
        calibrate(converted)

    return mtq.quantize(model, copy.deepcopy(getattr(mtq, preset)), forward_loop)


def quantize_and_compress(model: nn.Module, calibrate: Any, preset: str) -> nn.Module:
    from modelopt.torch.quantization import compress

    compress(model := quantize(model, calibrate, preset))
    return model


def modelopt_state(model: nn.Module) -> Any:
    import modelopt.torch.opt as mto

    return mto.modelopt_state(model)


def restore(model: nn.Module, structure: Any) -> nn.Module:
    import modelopt.torch.opt as mto

    return mto.restore_from_modelopt_state(model, structure)


def _export(model: nn.Module, folder: Path) -> None:
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.utils import distributed
    from torch.distributed.fsdp import FullyShardedDataParallel

    if isinstance(model, FullyShardedDataParallel):
        raise Unsupported("modelopt documents its export for FSDP2 alone")
    # Newer releases ask whoever has sharded the model to say so.
    if distributed.size() > 1 and hasattr(distributed, "set_distribution_plan"):
        plan = distributed.DistributionPlan(distributed.size(), dense="fsdp")
        distributed.set_distribution_plan(model, plan)
    export_hf_checkpoint(model, export_dir=folder)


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


class Modelopt(BuiltIn):
    name = "modelopt"
    packages = ("nvidia-modelopt",)
    modules = ("modelopt.torch.quantization",)
    recipes = tuple(map(_recipe, CONFIGS))

    def preload(self, device: str) -> None:
        super().preload(device)
        if device == "cuda":
            _build_extensions()

    def calls(self, recipe: Recipe) -> Calls:
        call = quantize_and_compress if recipe.weight == "packed" else quantize
        return Calls(
            partial(call, preset=CONFIGS[recipe.name]),
            calibrates=True,
            structure=modelopt_state,
            restore=restore,
        )

    def exporter(self, recipe: Recipe) -> Callable[[nn.Module, Path], None] | None:
        return _export if recipe.trainable else None
