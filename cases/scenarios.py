"""Every scenario, in the order in which they are applied."""

from collections.abc import Sequence
from dataclasses import replace

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import UNSHARDED, Case

from .kit import scenarios
from .kit.setups import Setup, Sharding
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


def plain(case: Case, adapter: Adapter, recipe: Recipe) -> Setup:
    """The case's set-up, before its scenarios have changed it."""
    fsdp = None if case.fsdp == UNSHARDED else case.fsdp
    sharding = Sharding(fsdp, case.order or "before")
    return Setup(adapter, recipe, sharding=sharding, world_size=case.world_size or 2)


def apply(names: Sequence[str], setup: Setup) -> Setup:
    setup = replace(setup, prequantized=setup.recipe.published)
    for name in sorted(names, key=list(SCENARIOS).index):
        setup = SCENARIOS[name].modify(setup)
    return setup
