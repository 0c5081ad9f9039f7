"""The scenarios that go through transformers, peft and accelerate. It imports none of them."""

from dataclasses import replace

from ..kit.scenarios import Scenario
from ..kit.setups import Setup

NAME = "accelerate"
PACKAGES = ("transformers", "peft", "accelerate")
COMBINES_WITH = (
    *("rank0_load", "tied", "mixed_bf16", "mixed_dtypes"),
    *("recompute", "flat_params", "shardable", "prequantized", "cuda_copies", "dora"),
)
NEED_IT = ("prequantized", "dora")
ON_A_CPU = "accelerate was patched to use FSDP on a CPU"


def _modify(setup: Setup) -> Setup:
    from . import accelerated

    return accelerated.modify(setup)


SCENARIOS = {
    "prequantized": Scenario(lambda setup: replace(setup, prequantized=True), only_order="before"),
    "dora": Scenario(lambda setup: replace(setup, dora=True), only_order="before", only_lora=True),
    NAME: Scenario(_modify, only_order="before", cpu_collectives=True),
}
