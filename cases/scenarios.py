"""Every scenario, in the order in which they are applied: the kit's, then the stacks'."""

from collections.abc import Sequence

from .kit import scenarios
from .kit.setups import Setup
from .stacks import shardable

SCENARIOS = scenarios.SCENARIOS | {"shardable": shardable.SCENARIO}


def apply(names: Sequence[str], setup: Setup) -> Setup:
    for name in sorted(names, key=list(SCENARIOS).index):
        setup = SCENARIOS[name].modify(setup)
    return setup
