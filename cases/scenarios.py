"""Every scenario, in the order in which they are applied."""

from collections.abc import Sequence
from dataclasses import replace

from qfsdp_matrix import Recipe

from .kit import scenarios
from .kit.setups import Setup
from .stacks import accelerate_scenario, diffusers_scenario, shardable

SCENARIOS = {
    **scenarios.SCENARIOS,
    **accelerate_scenario.SCENARIOS,
    diffusers_scenario.NAME: diffusers_scenario.SCENARIO,
    "shardable": shardable.SCENARIO,
}


def recipe_for(names: Sequence[str], recipe: Recipe) -> Recipe:
    for name in names:
        recipe = replace(recipe, dtype=SCENARIOS[name].dtype or recipe.dtype)
    return recipe


def apply(names: Sequence[str], setup: Setup) -> Setup:
    setup = replace(setup, prequantized=setup.recipe.published)
    for name in sorted(names, key=list(SCENARIOS).index):
        setup = SCENARIOS[name].modify(setup)
    return setup
