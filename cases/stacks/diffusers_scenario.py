"""The scenario `diffusers`. It does not import that library."""

from ..kit.scenarios import MODEL, Scenario
from ..kit.setups import Setup

NAME = "diffusers"
PACKAGES = ("diffusers", "transformers", "peft")
MODULES = (f"{__package__}.wan", "diffusers.models.transformers.transformer_wan")
ON_A_CPU = "diffusers was patched to take bitsandbytes on a CPU"


def _with_diffusers(setup: Setup) -> Setup:
    from . import wan

    return wan.modify(setup)


SCENARIO = Scenario(_with_diffusers, sets=(MODEL,), only_order="before", only_lora=True)
