"""What workers, hosts and ranks send each other.

The ranks move in lockstep: every command gets one `Reply` from each, and the next command waits
for them all. So no rank can pair one check's collective with another's.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.suite import Job, ModelSpec

HOST_VARIABLES = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
LOOPBACK_VARIABLES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)


@dataclass(frozen=True)
class HostSpec:
    device: str
    launcher: str
    model: ModelSpec | None
    scratch: Path
    scenarios: frozenset[str]
    """The run's, for which a forking parent is warmed up."""
    share_gpu: bool = False
    # The rest differs between a run's hosts.
    locator: str = ""
    """The adapter, as `locators.load` takes it."""
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables, set before torch is imported."""
    modules: tuple[str, ...] = ()
    """What the scenario has the parent import, after the backend."""


@dataclass(frozen=True)
class Begin:
    """To a host: have these ranks take up the job."""

    job: Job
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Join:
    """To ranks: form a process group through this store."""

    address: tuple[str, int]
    prefix: str
    timeout: float
    cpu_too: bool = False


@dataclass(frozen=True)
class Do:
    """To ranks: `prepare` or `run` a check, or `leave` the job."""

    action: Literal["prepare", "run", "leave"]
    check: str = ""


@dataclass(frozen=True)
class HostCommand:
    """To a host: fetch the ranks' `stacks`, `kill` the ranks, or `keep` them for the next job."""

    action: Literal["stacks", "kill", "keep"]


@dataclass(frozen=True)
class Stage:
    rank: int
    name: str
    shared: bool


@dataclass(frozen=True)
class Reply:
    rank: int
    outcome: Outcome | None = None
    raised: bool = False
    transport: bool = False
    """The error says only that a peer went away or did not answer."""
    damaged: bool = False
    """The process must not be used again."""
    imported: tuple[str, ...] = ()
    """Parts of torch that the rank had to import, which the next ones can be forked with."""


@dataclass(frozen=True)
class Done:
    """From a host: the command is carried out."""

    stacks: dict[int, str] = field(default_factory=dict)
