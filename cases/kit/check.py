"""What a check is: two plain functions over a set-up, and what they need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .setups import Setup
from .verdict import Verdict


@dataclass
class Check:
    expect: Callable[[Setup], Any]
    """Runs the reference, before any process group exists."""
    verify: Callable[[Setup, Any, Verdict], None]
    """Runs the sharded model on every rank, and compares it with what `expect` returned."""
    gradients: bool = False
    """`expect` runs a backward pass, whose order of summing follows the generation of FSDP."""
    loads: int = 1
    """How many models `verify` builds from the reference's weights."""
    # The rest is for the runner, and `suite.Needs` describes it.
    explained_by: tuple[str, ...] = ()
    launches: Callable[[int], tuple[int, ...]] = lambda world_size: (world_size,)
    grouped: bool = True
    applies: Callable[[Any], bool] = lambda recipe: True
    bytes_per_parameter: tuple[int, int] = (24, 36)
    version: int = 1
