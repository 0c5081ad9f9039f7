"""Every scenario, in the order in which they are applied."""

from collections.abc import Sequence

from .kit import scenarios
from .kit.setups import Setup
from .stacks import accelerate_scenario, shardable

SCENARIOS = {
    **scenarios.SCENARIOS,
    **accelerate_scenario.SCENARIOS,
    "mixed_dtypes": scenarios.MIXED_DTYPES,
    "shardable": shardable.SCENARIO,
}


def apply(names: Sequence[str], setup: Setup) -> Setup:
    for name in sorted(names, key=list(SCENARIOS).index):
        setup = SCENARIOS[name].modify(setup)
    return setup
