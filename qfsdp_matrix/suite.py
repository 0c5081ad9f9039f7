"""What the core needs to know of a suite of scenarios and checks."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from qfsdp_matrix.adapter import Adapter, Recipe
from qfsdp_matrix.ids import Case
from qfsdp_matrix.results import Outcome


@dataclass(frozen=True)
class ModelSpec:
    """The user's own model: `hf:NAME_OR_DIR` or `FILE.py:FACTORY`."""

    source: str
    layers: int | None = None


@dataclass(frozen=True)
class Job:
    """One launch of ranks for a case."""

    case: Case
    ranks: int
    step: int
    """Which of a check's launches this is."""
    seed: int
    model: ModelSpec | None
    scratch: Path
    """A folder that the case's launches share."""
    references: Path
    """A folder that the run's cases share."""


@dataclass(frozen=True)
class Check:
    """How to run one check, or one op."""

    launches: Callable[[int], tuple[int, ...]] = lambda world_size: (world_size,)
    """The number of ranks in each launch, for a case's world size."""
    grouped: bool = True
    """The ranks need a process group."""
    explained_by: tuple[str, ...] = ()
    """Checks whose wrong result, if they have one, is the cause of this check's."""
    applies: Callable[[Recipe], bool] = lambda recipe: True
    bytes_per_parameter: Callable[[Recipe], int] = lambda recipe: 36 if recipe.trainable else 24
    """Roughly what a rank holds at its peak, for each parameter of a user's model."""


class Scenario(Protocol):
    @property
    def world_size(self) -> int | None:
        """The number of ranks, where the scenario is about it."""

    def applies(self, case: Case, own_model: bool) -> bool: ...


class SubjectError(Exception):
    """Marks its `__cause__` as raised by the code under test, not by the harness."""


class Trial(Protocol):
    """One rank's part in a job."""

    def prepare(self, check: str) -> None:
        """Compute the check's reference. No process group exists yet."""

    def run(self, check: str) -> Outcome: ...


Announce = Callable[[str, bool], None]
"""Reports the stage that a rank enters, and whether every check of the case goes through it."""


@dataclass(frozen=True)
class Suite:
    scenarios: Mapping[str, Scenario]
    checks: Mapping[str, Check]
    ops: Mapping[str, Check]
    trial: Callable[[Job, int, Adapter, Any, Announce], Trial]
    """Takes the job, the rank, the adapter, the rank's device and the way to report stages."""
    preload: Callable[[Collection[str], ModelSpec | None], None]
    """Imports what trials need, and rehearses for the given scenarios, so that forks start warm."""
    inspect_model: Callable[[ModelSpec, Collection[tuple[int, int]], int], str]
    """Takes each launch's ranks and bytes per parameter, and the bytes that are free.

    Refuses a model, or returns its public name.
    """

    def check(self, case: Case, name: str) -> Check:
        return (self.ops if case.is_op else self.checks)[name]

    def launches(self, case: Case, name: str) -> tuple[int, ...]:
        return self.check(case, name).launches(case.world_size or 1)
