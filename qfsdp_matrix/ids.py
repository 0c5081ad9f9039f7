"""Cases, and the ids of their cells."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

GENERATIONS = ("fsdp1", "fsdp2")
ORDERS = ("before", "after")
CONTROL = "control"

_ID = re.compile(
    r"([^/\s]+)/([^/\s]+)/(?:op|([^/\s]+)/([^/\s]+)/([^/\s]+)/w([1-9]\d{0,5}))/([^/\s]+)"
)


@dataclass(frozen=True)
class Case:
    """One process group. With no FSDP generation, it stands for a recipe's op cells."""

    backend: str
    recipe: str
    fsdp: str | None = None
    order: str | None = None
    scenario: str | None = None
    world_size: int | None = None

    @property
    def is_op(self) -> bool:
        return self.fsdp is None

    @property
    def id(self) -> str:
        rest = (
            "op" if self.is_op else f"{self.fsdp}/{self.order}/{self.scenario}/w{self.world_size}"
        )
        return f"{self.backend}/{self.recipe}/{rest}"

    def cell(self, check: str) -> str:
        return f"{self.id}/{check}"


def parse(cell_id: str) -> tuple[Case, str]:
    """The case and the check (or op) that an id names."""
    match = _ID.fullmatch(cell_id)
    if not match:
        raise ValueError(f"{cell_id!r} is not a cell id")
    backend, recipe, fsdp, order, scenario, size, check = match.groups()
    return Case(backend, recipe, fsdp, order, scenario, int(size) if size else None), check


def digest(ids: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()[:16]


def matches(pattern: str, cell_id: str) -> bool:
    """Whether a glob, or a prefix of whole segments, covers the id."""
    pattern = pattern.strip().rstrip("/")
    return fnmatchcase(cell_id, pattern) or fnmatchcase(cell_id, pattern + "/*")


def select(pattern: str, ids: Collection[str]) -> list[str]:
    """The ids that match. `modelopt/int8` is one recipe; `torchao/int8`, no name, is several."""
    return [i for i in ids if matches(pattern, i)] or [i for i in ids if i.startswith(pattern)]
