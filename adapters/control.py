"""No quantization at all: tells the platform's faults from a backend's."""

from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe


class Control(Adapter):
    name = "control"
    recipes = (
        Recipe("float", trainable=True, saves_memory=False, quantizes=False, experts=True),
        Recipe("float_lora", saves_memory=False, quantizes=False, experts=True),
    )

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        # A calibration pass that fails on a float model is no backend's fault either.
        calibrate(model)
        return model

    quantize_after_shard = quantize_before_shard
