"""optimum-quanto: `quantize` swaps the layers, and `freeze` stores their weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from qfsdp_matrix import Adapter, Calibrate, Recipe

if TYPE_CHECKING:
    from torch import nn


class Quanto(Adapter):
    name = "quanto"
    packages = ("optimum-quanto",)
    modules = ("optimum.quanto",)
    on_request = True
    recipes = tuple(Recipe(name) for name in ("int8", "float8", "int4"))

    def preload(self, device: str) -> None:
        import os
        import sysconfig

        import torch

        super().preload(device)
        # 4 bits need an extension. Build it now, with the ninja that quanto installs, or the first
        # forward would look like a hang.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        torch.ops.quanto.unpack(torch.zeros(2, dtype=torch.uint8, device=device), 4)

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from optimum import quanto
        from torch import nn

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
