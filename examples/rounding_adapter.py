"""A complete adapter: it rounds each row of every Linear to 255 levels, and keeps it in float."""

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from qfsdp_matrix import Adapter, Calibrate, Recipe, Unsupported


class Rounding(Adapter):
    name = "rounding"
    recipes = (Recipe("int8", trainable=True, saves_memory=False, weight="float"),)

    @torch.no_grad()
    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                step = layer.weight.abs().amax(dim=1, keepdim=True) / 127
                layer.weight.copy_((layer.weight / step).round() * step)
        return model

    def quantize_after_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        if isinstance(model, FullyShardedDataParallel):
            raise Unsupported("FSDP1's shards cut across rows; quantize before wrapping")
        return self.quantize_before_shard(model, recipe, calibrate)
