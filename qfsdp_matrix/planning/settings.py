"""What a user asks of a run."""

from dataclasses import dataclass

PROFILES = ("quick", "smoke", "pr", "default", "full")
DEVICES = ("auto", "cpu", "cuda")
LAUNCHERS = ("auto", "fork", "pool", "spawn")
MAX_WORLD_SIZE = 1024


@dataclass(frozen=True)
class Selection:
    """Which cells. An empty axis leaves the choice to the profile."""

    patterns: tuple[str, ...] = ()
    profile: str = "default"
    backends: tuple[str, ...] = ()
    recipes: tuple[str, ...] = ()
    fsdp: tuple[str, ...] = ()
    orders: tuple[str, ...] = ()
    scenarios: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    world_sizes: tuple[int, ...] = ()
    adapters: tuple[str, ...] = ()
    model: str | None = None
    layers: int | None = None
    seed: int = 0
    split: tuple[int, int] | None = None


@dataclass(frozen=True)
class Execution:
    """How to run them."""

    device: str = "auto"
    launcher: str = "auto"
    jobs: int | None = None
    timeout: float | None = None
