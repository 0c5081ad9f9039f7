"""The scenarios that go through transformers, peft and accelerate. It imports none of them."""

from collections.abc import Collection
from dataclasses import replace

from ..kit.scenarios import MODEL, Scenario
from ..kit.setups import Setup

NAME, TRAINER = "accelerate", "trainer"
PACKAGES = ("transformers", "peft", "accelerate")
NEED_IT = ("prequantized", "dora", "fused_experts")
COMBINES_WITH = (
    *("rank0_load", "tied", "mixed_bf16", "mixed_dtypes"),
    *("recompute", "flat_params", "shardable", "cuda_copies", *NEED_IT),
)
ON_A_CPU = "accelerate was patched to use FSDP on a CPU"


def framework(scenarios: Collection[str]) -> str | None:
    """Which of the two prepares the model, if either does."""
    return next((name for name in (NAME, TRAINER) if name in scenarios), None)


def _with_accelerate(setup: Setup) -> Setup:
    from . import accelerated

    return accelerated.modify(setup)


def _with_trainer(setup: Setup) -> Setup:
    from . import trainer

    return trainer.with_trainer(setup)


SCENARIOS = {
    "prequantized": Scenario(lambda setup: replace(setup, prequantized=True), only_order="before"),
    "dora": Scenario(lambda setup: replace(setup, dora=True), only_order="before", only_lora=True),
    "fused_experts": Scenario(lambda setup: replace(setup, fused_experts=True), sets=(MODEL,)),
    NAME: Scenario(_with_accelerate, only_order="before", cpu_collectives=True),
    TRAINER: Scenario(_with_trainer, only_order="before", cpu_collectives=True),
}
