"""What a suite of scenarios and checks implements, and all of the core that it may use."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from qfsdp_matrix import locators
from qfsdp_matrix.adapter import Adapter, Recipe
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results.cells import Outcome, Roles
from qfsdp_matrix.results.ids import GENERATIONS, ORDERS, UNSHARDED, Case

__all__ = [
    "GENERATIONS",
    "ORDERS",
    "UNSHARDED",
    "Case",
    "Outcome",
    "Roles",
    "UsageError",
    "locators",
]


@dataclass(frozen=True)
class ModelSpec:
    """The user's own model."""

    locator: str
    layers: int | None = None
    packages: tuple[str, ...] = ()
    """Distributions whose versions are recorded with the results."""
    quantization: Mapping[str, Any] | None = None
    """How it was saved, if it is already quantized."""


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


class Needs(Protocol):
    """What the runner must know of one check, or one op."""

    grouped: bool
    """The ranks need a process group."""
    explained_by: tuple[str, ...]
    """Checks whose wrong result, if they have one, is the cause of this check's."""
    bytes_per_parameter: tuple[int, int]
    """Roughly what a rank holds at its peak, with frozen and with trainable weights."""
    version: int
    """Goes up when the check asks more, so that the gate does not blame that on a backend."""

    def applies(self, recipe: Recipe, /) -> bool: ...

    def launches(self, world_size: int, /) -> tuple[int, ...]:
        """The number of ranks in each launch, for a case's world size."""


@dataclass(frozen=True)
class Placement:
    """Where a scenario, or a combination of them, can be planned."""

    world_size: int | None
    """The number of ranks, where the scenario is about it."""
    applies: Callable[[Case, Recipe, ModelSpec | None], bool]
    packages: tuple[str, ...] = ()
    """Distributions that it needs. Their versions are recorded with the results."""
    modules: tuple[str, ...] = ()
    """To import before ranks are forked. Cases that differ in these do not share a parent."""
    cpu_collectives: bool = False
    """Even on GPUs, the process group must carry tensors that are on the CPU."""
    cpu_workaround: str = ""
    """What is done to make it run on a CPU. Its cells record that."""
    left_out: tuple[str, ...] = ()
    """Checks that mean nothing in it."""


class SubjectError(Exception):
    """Marks its `__cause__` as raised by the code under test, not by the harness."""

    earlier: Outcome | None = None
    """A wrong result that came before it, and outranks it."""
    metrics: Mapping[str, Any] = {}
    """What the check had recorded by then."""


class Trial(Protocol):
    """One rank's part in a job."""

    def prepare(self, check: str) -> None:
        """Compute the check's reference. No process group exists yet."""

    def run(self, check: str) -> Outcome: ...


Choice = tuple[str, str, str]
"""An FSDP generation, an order and a check."""

Announce = Callable[[str, bool], None]
"""Reports the stage that a rank enters, and whether every check of the case goes through it."""


@dataclass(frozen=True)
class Suite:
    version: int
    """Goes up when a model, an input or a figure changes, so that figures are not comparable."""
    roles: Roles
    scenarios: Sequence[str]
    profile: Callable[[str, str, Recipe], Mapping[str, Collection[Choice]]]
    """A profile's scenarios for a backend's recipe, each with the cells that it runs there.

    Those of `any` are all that a pattern may match.
    """
    dropped: Callable[[str, str, Recipe], Collection[str]]
    """Takes the same. Patterns for the cells that the profile had in an earlier release."""
    packages: Mapping[str, tuple[str, ...]]
    """What each scenario needs, if it needs anything."""
    placement: Callable[[Sequence[str]], Placement]
    """Takes the scenarios to combine, and raises UsageError if they conflict."""
    checks: Mapping[str, Needs]
    ops: Mapping[str, Needs]
    trial: Callable[[Job, int, Adapter, Recipe, Any, Announce], Trial]
    """Takes the job, the rank, the adapter, its recipe, the device and the way to report stages."""
    script: Callable[[Case, str, Adapter, Recipe, int, Outcome | None], str | None]
    """A cell as a short Python file that needs no harness, if the suite can write one.

    It takes the check and, last, the seed and the cell's outcome, if that is known.
    """
    snippet: Callable[[Case, Adapter, Recipe], str]
    """The lines that set a case up in a user's own program."""
    whose_on_any_machine: Callable[[Case, Outcome], str | None]
    """For a failure of the control that has nothing to do with the device: whose it is."""
    smoke_check: str
    """The check that tells soonest whether ranks can train together."""
    warm_up_checks: tuple[str, ...]
    """Run on a float model before ranks are forked, so that no fork pays for torch's set-up."""
    warm_up_scenarios: tuple[str, ...]
    """Those with a set-up of their own, which is run there too if the run has them."""
    locate_model: Callable[[str | None, int | None], ModelSpec | None]
    """Takes --model and --layers."""
    preload_model: Callable[[ModelSpec], None]
    inspect_model: Callable[[ModelSpec, Collection[tuple[int, int]], int], str]
    """Takes each launch's ranks and bytes per parameter, and the bytes that are free.

    Refuses a model, or returns its public name.
    """

    def needs(self, case: Case, name: str) -> Needs:
        return (self.ops if case.is_op else self.checks)[name]

    def placement_of(self, case: Case) -> Placement:
        return self.placement(case.scenarios)

    def can_run(self, case: Case) -> bool:
        """A scenario may exist only as a part of a combination."""
        try:
            self.placement_of(case)
        except UsageError:
            return False
        return True

    def launches(self, case: Case, name: str) -> tuple[int, ...]:
        return self.needs(case, name).launches(case.world_size or 1)
