"""The checkpoint also loads at a smaller and at a larger world size."""

import torch
import torch.distributed as dist

from ..check import Check
from ..setups import Setup
from ..verdict import Verdict
from .checkpoint import OUTPUT, compare, expect, restore, save


def launches(world_size: int) -> tuple[int, ...]:
    """Save, then load at half and at twice the size, which makes no even shard uneven."""
    half = world_size // 2
    smaller = half - half % 2 if world_size >= 4 else half  # a 2-D mesh needs an even number
    return tuple(ranks for ranks in (world_size, smaller, world_size * 2) if ranks)


def verify(setup: Setup, expected: None, verdict: Verdict) -> None:
    if setup.process.launch:
        cause = "the checkpoint does not load at another world size"
        compare(setup, verdict, cause, restore(setup), torch.load(setup.process.folder / OUTPUT))
        return
    # The files that `checkpoint` saved will do, since loading them changes nothing.
    saved = [(setup.process.folder / OUTPUT).exists()]
    dist.broadcast_object_list(saved)
    if not saved[0]:
        save(setup)


CHECK = Check(
    expect, verify, explained_by=("forward", "state_dict", "checkpoint"), launches=launches
)
