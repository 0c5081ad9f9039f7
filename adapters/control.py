"""No quantization at all: tells the platform's faults from a backend's."""

from typing import Any

from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe


def only_calibrate(model: nn.Module, calibrate: Any) -> nn.Module:
    # A calibration pass that fails on a float model is no backend's fault either.
    calibrate(model)
    return model


class Control(BuiltIn):
    name = "control"
    recipes = (
        Recipe("float", trainable=True, saves_memory=False, quantizes=False, experts=True),
        Recipe("float_lora", saves_memory=False, quantizes=False, experts=True),
    )

    def calls(self, recipe: Recipe) -> Calls:
        return Calls(only_calibrate, calibrates=True)
