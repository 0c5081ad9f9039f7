"""The scenarios. Each differs from `base` in one way."""

from dataclasses import dataclass

import torch

from qfsdp_matrix.ids import GENERATIONS, ORDERS, Case


@dataclass(frozen=True)
class Scenario:
    model: str = "base"
    """A key of `models.MODELS`."""
    world_size: int | None = None
    min_ranks: int = 1
    generations: tuple[str, ...] = GENERATIONS
    orders: tuple[str, ...] = ORDERS
    same_data: bool = False
    warm: bool = False
    param_dtype: torch.dtype | None = None
    rank0_load: bool = False
    cpu_offload: bool = False
    recompute: bool = False
    compile: bool = False
    flat_params: bool = False
    hsdp: bool = False
    tensor_parallel: bool = False

    def applies(self, case: Case, own_model: bool) -> bool:
        assert case.world_size
        return (
            case.fsdp in self.generations
            and case.order in self.orders
            and case.world_size >= self.min_ranks
            and not (case.world_size % 2 and (self.hsdp or self.tensor_parallel))
            and not (own_model and self.model != "base")
        )


SCENARIOS = {
    "base": Scenario(),
    "same_data": Scenario(same_data=True),
    "single_unit": Scenario(model="single_linear"),
    "odd_dims": Scenario(model="odd_dims"),
    "uneven": Scenario(model="uneven", world_size=3, min_ranks=2),
    "empty_shard": Scenario(model="one_row_head", min_ranks=2),
    "warm": Scenario(warm=True, orders=("after",)),
    "mixed_bf16": Scenario(param_dtype=torch.bfloat16),
    "mixed_fp16": Scenario(param_dtype=torch.float16),
    "tied": Scenario(model="tied"),
    "moe": Scenario(model="experts", min_ranks=2),
    "transformer": Scenario(model="decoder"),
    "rank0_load": Scenario(rank0_load=True, min_ranks=2),
    "cpu_offload": Scenario(cpu_offload=True),
    "recompute": Scenario(recompute=True),
    "compile": Scenario(compile=True),
    "flat_params": Scenario(flat_params=True, generations=("fsdp1",)),
    "hsdp": Scenario(hsdp=True, world_size=4, min_ranks=4),
    "tensor_parallel": Scenario(model="one_block", tensor_parallel=True, world_size=4, min_ranks=4),
}
