"""Cases, and the grammar of their cells' ids. It imports nothing but the standard library."""

import hashlib
import heapq
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

GENERATIONS = ("fsdp1", "fsdp2")
UNSHARDED = "unsharded"
"""In place of a generation: a case that is run to see whether an error needs FSDP. Never a cell."""
ORDERS = ("before", "after")

_ID = re.compile(
    r"([^/\s]+)/([^/\s]+)/(?:op|([^/\s]+)/([^/\s]+)/([^/\s]+)/w([1-9]\d{0,5}))/([^/\s]+)"
)
_GLOB = re.compile(r"[*?[]")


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
    def scenarios(self) -> list[str]:
        return self.scenario.split("+") if self.scenario else []

    @property
    def id(self) -> str:
        where = f"{self.fsdp}/{self.order}/{self.scenario}/w{self.world_size}"
        return f"{self.backend}/{self.recipe}/{'op' if self.is_op else where}"

    def cell(self, check: str) -> str:
        return f"{self.id}/{check}"


def parse(cell_id: str) -> tuple[Case, str]:
    """The case and the check (or op) that an id names."""
    match = _ID.fullmatch(cell_id)
    if not match:
        raise ValueError(f"{cell_id!r} is not a cell id")
    backend, recipe, fsdp, order, scenario, size, check = match.groups()
    return Case(backend, recipe, fsdp, order, scenario, int(size) if size else None), check


def case_id(cell_id: str) -> str:
    return cell_id.rpartition("/")[0]


def is_cell(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def prefixes(ids: Iterable[str], like: str) -> list[str]:
    """Ids cut to as many names as a mistyped pattern has: those that share the most with it."""
    names = like.strip("/").split("/")
    cut = dict.fromkeys(tuple(cell_id.split("/")[: len(names)]) for cell_id in ids)
    closest = heapq.nlargest(500, cut, key=lambda own: len({*own}.intersection(names)))
    return ["/".join(own) for own in closest]


def combined(scenarios: Iterable[str]) -> str:
    """Several scenarios as an id holds them."""
    return "+".join(sorted({name.strip() for name in scenarios}))


def scenarios_in(pattern: str) -> list[str]:
    """The combinations that a pattern names. After a glob, one may stand anywhere."""
    names = pattern.split("/")
    return [
        name
        for place, name in enumerate(names)
        if "+" in name and not _GLOB.search(name)
        if place == 4 or "*" in "".join(names[:place])
    ]


def world_sizes_in(pattern: str) -> tuple[int, ...]:
    return tuple(int(size) for size in re.findall(r"/w(\d{1,9})(?:/|$)", pattern))


@cache
def _spellings(pattern: str) -> set[str]:
    """As typed, since a recipe's name may hold a plus, and with its scenarios in order."""
    pattern = pattern.strip().rstrip("/")
    typed = scenarios_in(pattern)
    names = (combined(n.split("+")) if n in typed else n for n in pattern.split("/"))
    return {pattern, "/".join(names)}


def digest(ids: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()[:16]


def matches(pattern: str, cell_id: str) -> bool:
    """Whether a glob, or a prefix of whole segments, covers the id."""
    return any(
        fnmatchcase(cell_id, text) or fnmatchcase(cell_id, text + "/*")
        for text in _spellings(pattern)
    )


def select(pattern: str, ids: Collection[str]) -> list[str]:
    """The ids that match. `modelopt/int8` is one recipe; `torchao/int8`, no name, is several."""
    return [i for i in ids if matches(pattern, i)] or [i for i in ids if i.startswith(pattern)]
