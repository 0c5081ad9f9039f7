"""What a check is: two plain functions over a set-up, and what they need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .setups import Setup
from .verdict import Verdict


@dataclass(frozen=True)
class Check:
    expect: Callable[[Setup], Any]
    """Runs the reference, before any process group exists."""
    verify: Callable[[Setup, Any, Verdict], None]
    """Runs the sharded model on every rank, and compares it with what `expect` returned."""
    explained_by: tuple[str, ...] = ()
    """Checks whose wrong result, if they have one, is the cause of this check's."""
    launches: Callable[[int], tuple[int, ...]] = lambda world_size: (world_size,)
    """The number of ranks in each launch, for a case's world size."""
    bytes_per_parameter: tuple[int, int] = (24, 36)
    """Roughly what a rank holds at its peak, with frozen and with trainable weights."""
    gradients: bool = False
    """`expect` runs a backward pass, whose order of summing follows the generation of FSDP."""
    frozen_only: bool = False
    loads: int = 1
    """How many models `verify` builds from the reference's weights."""
