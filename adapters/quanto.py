"""optimum-quanto: `quantize` swaps the layers, and `freeze` stores their weights."""

import fcntl
import os
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe


def _build_extension(device: str) -> None:
    """4 bits need one. Left to the first forward, its build would look like a hang."""
    from optimum.quanto.library import extensions

    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # quanto installs ninja
    with open(extensions.__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # A build that was killed leaves torch's lock behind, and the next would wait for ever.
        for lock in Path(extensions.__file__).parent.glob("*/build/lock"):
            lock.unlink()
        torch.ops.quanto.unpack(torch.zeros(2, dtype=torch.uint8, device=device), 4)


class Quanto(Adapter):
    name = "quanto"
    packages = ("optimum-quanto",)
    modules = ("optimum.quanto",)
    on_request = True
    recipes = tuple(Recipe(name) for name in ("int8", "float8", "int4"))

    def preload(self, device: str) -> None:
        super().preload(device)
        with suppress(Exception):  # then the 4-bit cells meet the failure themselves
            _build_extension(device)

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from optimum import quanto

        # quantize swaps a layer in its parent, so a lone Linear needs one.
        parent = nn.Sequential(model)
        quanto.quantize(parent, weights=f"q{recipe.name}")
        quanto.freeze(parent)
        # The new layers come out trainable, and the ones that they replace were frozen.
        for layer in parent.modules():
            if isinstance(layer, quanto.QModuleMixin):
                layer.requires_grad_(False)
        return parent[0]

    quantize_after_shard = quantize_before_shard

    def quantization_config(self, recipe: Recipe) -> Any:
        from transformers import QuantoConfig

        return QuantoConfig(weights=recipe.name)
