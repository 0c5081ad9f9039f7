"""Tells a library that turns down a model's shapes from one that quantizes nothing at all."""

from dataclasses import replace

from . import building, fidelity, models
from .setups import Setup

REASON = "the library left every layer as it was, though it quantizes layers of other shapes"


def _fraction(setup: Setup) -> float:
    quantized = building.reference(setup)
    calls = fidelity.watch(quantized.model)
    quantized.output(0, 0)
    return fidelity.quantized_fraction(quantized, building.reference(setup, quantize=False), calls)


def skips_every_layer(setup: Setup) -> bool:
    if setup.model is models.BASE or setup.load or not setup.recipe.quantizes:
        return False
    return not _fraction(setup) and bool(_fraction(replace(setup, model=models.BASE)))
