"""The content of results.json."""

from math import isfinite
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from qfsdp_matrix.results import ids

FORMAT = 1

Status = Literal[
    "harness_error", "wrong", "crash", "hang", "error", "unsupported", "untested", "pass"
]
WORST_FIRST: tuple[Status, ...] = get_args(Status)
LOUD = frozenset({"error", "crash", "hang"})
RED = LOUD | {"wrong"}
# How the message of an `untested` cell begins, where the gate must know the reason.
MISFIT = "the adapter does not fit this revision"
OUT_OF_MEMORY = "this machine ran out of memory"


class Outcome(BaseModel):
    """What was observed of one check."""

    status: Status
    stage: str | None = None
    rank: int | None = None
    message: str = ""
    cause: str = ""
    """For `wrong`: the kind of fault, in words that hold no figure or parameter name."""
    frame: str = ""
    """The innermost library frame, as `package/file.py:function`."""
    traceback: str = ""
    tolerance: float | None = None
    metrics: dict[str, Any] = {}
    seconds: float = 0.0
    without_fsdp: Literal["runs", "fails alike", "fails otherwise"] | None = None
    """For a loud failure: what the same check did on the unsharded model, if that was tried."""
    blame: str | None = None
    """The library at fault, where a float model fails alike and would on any machine."""
    faults: dict[str, str] = Field(default={}, exclude=True)
    """For `wrong`: each cause that the check found, with its message. It is not stored."""

    @property
    def summary(self) -> str:
        return self.cause or self.message.strip().partition("\n")[0]

    @property
    def is_misfit(self) -> bool:
        return self.status == "untested" and self.message.startswith(MISFIT)

    @field_validator("metrics")
    @classmethod
    def _finite(cls, metrics: dict[str, Any]) -> dict[str, Any]:
        """NaN and Inf become None, as they do in JSON. No comparison can then overlook one."""
        return {k: None if type(v) is float and not isfinite(v) else v for k, v in metrics.items()}


class Cell(Outcome):
    model_config = ConfigDict(extra="allow")

    id: str
    finding: str = ""
    """The signature of the cause. Empty for a pass."""
    backend: str = ""
    recipe: str = ""
    fsdp: str | None = None
    order: str | None = None
    scenario: str | None = None
    world_size: int | None = None
    check: str = ""
    """The check, or for an op cell (whose `fsdp` is None) the op."""

    @property
    def case(self) -> ids.Case:
        return ids.parse(self.id)[0]

    @property
    def recipe_id(self) -> str:
        return f"{self.backend}/{self.recipe}"

    @model_validator(mode="after")
    def _axes_from_id(self) -> Self:
        case, check = ids.parse(self.id)
        vars(self).update(vars(case), check=check)
        return self


class Environment(BaseModel):
    """The stack and the machine. It is published, so it names no person, host or folder."""

    model_config = ConfigDict(extra="allow")

    device: str
    packages: dict[str, str]
    python: str | None = None
    cpu: str | None = None
    cpu_features: list[str] = []
    gpu: str | None = None
    gpu_capability: tuple[int, int] | None = None
    ranks_per_gpu: int | None = None
    collectives: str | None = None
    model: str | None = None
    """The user's own model, or None for the suite's."""
    adapters: dict[str, str] = {}
    """For each backend given with --adapter, `FILE.py:CLASS`."""

    def differences(self, other: "Environment") -> list[str]:
        """One line for each fact that differs, from this environment to the other."""
        old, new = self._facts(), other._facts()
        return [
            f"{key}: {old.get(key) or 'none'} -> {new.get(key) or 'none'}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]

    def _facts(self) -> dict[str, Any]:
        facts = self.model_dump(exclude={"packages"}, exclude_defaults=True)
        return self.packages | facts | {"cpu_features": " ".join(self.cpu_features)}


class Roles(BaseModel):
    """The suite's names for the few things that the core relies on.

    The defaults are those of the files that were written before these were recorded.
    """

    control: str = "control"
    """The backend that quantizes nothing."""
    scenario: str = "base"
    """The one that changes nothing."""
    cure: str = "shardable"
    """The scenario that a user adds in order to make a set-up work."""
    framework: str = "accelerate"
    """The scenario of those who never shard a model by hand."""
    gpu: str = "cuda_copies"
    """The scenario that imitates a fault which every GPU has."""


class Claims(BaseModel):
    """What a recipe says of itself."""

    trainable: bool
    saves_memory: bool
    quantizes: bool = True


class RunInfo(BaseModel):
    """How the cells were chosen and run."""

    date: str | None = None
    profile: str | None = None
    seed: int = 0
    launcher: str | None = None
    nodes: int = 1
    plan: str | None = None
    """A digest of the ids of the whole plan, before any --split."""
    planned: int | None = None
    """How many cells this file holds when it is complete."""
    split: tuple[int, int] | None = None
    files: dict[str, str] = {}
    """Digests of the adapter and model files."""
    suite: int = 1
    """The version of the models, inputs and figures."""
    checks: dict[str, int] = {}
    """The version of each check or op that is past its first."""
    dropped: list[str] = []
    """Patterns for the cells that the profile had in an earlier release."""
    roles: Roles = Roles()
    packages: dict[str, list[str]] = {}
    """The distributions that belong to each backend and scenario."""
    recipes: dict[str, Claims] = {}
    """By `BACKEND/RECIPE`."""
    seconds: float = 0.0


class Results(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    complete: bool
    environment: Environment
    run: RunInfo = RunInfo()
    cells: list[Cell]
    scripts: dict[str, str] = {}
    """By its cell's id, a script for each red finding, as `repro` writes it."""
    snippets: dict[str, str] = {}
    """By a case's id, the lines of code that set it up."""

    @model_validator(mode="after")
    def _ids_are_unique(self) -> Self:
        seen = set()
        for cell in self.cells:
            if cell.id in seen:
                raise ValueError(f"the cell {cell.id} appears twice")
            seen.add(cell.id)
        return self
