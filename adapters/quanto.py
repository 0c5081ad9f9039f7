"""optimum-quanto: `quantize` swaps the layers, and `freeze` stores their weights."""

import fcntl
import os
import sysconfig
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe


def build_extension(device: str) -> None:
    """4 bits need one. Left to the first forward, its build would look like a hang."""
    from optimum.quanto.library import extensions

    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # quanto installs ninja
    with open(extensions.__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # A build that was killed leaves torch's lock behind, and the next would wait for ever.
        for lock in Path(extensions.__file__).parent.glob("*/build/lock"):
            lock.unlink()
        torch.ops.quanto.unpack(torch.zeros(2, dtype=torch.uint8, device=device), 4)


def quantize(model: nn.Module, weights: str) -> nn.Module:
    from optimum import quanto

    parent = nn.Sequential(model)  # a layer is swapped in its parent, so a lone Linear needs one
    quanto.quantize(parent, weights=weights)
    quanto.freeze(parent)
    for layer in parent.modules():
        if isinstance(layer, quanto.QModuleMixin):
            layer.requires_grad_(False)  # as the layer that it replaces was
    return parent[0]


def transformers_config(weights: str) -> Any:
    from transformers import QuantoConfig

    return QuantoConfig(weights=weights)


class Quanto(BuiltIn):
    name = "quanto"
    packages = ("optimum-quanto",)
    modules = ("optimum.quanto",)
    on_request = True
    recipes = tuple(Recipe(name) for name in ("int8", "float8", "int4"))

    def preload(self, device: str) -> None:
        super().preload(device)
        with suppress(Exception):  # then the 4-bit cells meet the failure themselves
            build_extension(device)

    def calls(self, recipe: Recipe) -> Calls:
        return Calls(
            partial(quantize, weights=f"q{recipe.name}"),
            quantization_config=partial(transformers_config, weights=recipe.name),
            build=build_extension if recipe.name == "int4" else None,
        )
