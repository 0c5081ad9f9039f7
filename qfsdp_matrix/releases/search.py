"""Finds the first release whose outcome differs from the oldest one's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.results.signatures import symptom

_Release = TypeVar("_Release")


@dataclass(frozen=True)
class Change(Generic[_Release]):
    before: _Release
    """The last release that is known to have the oldest one's outcome."""
    skipped: Sequence[_Release]
    """Those between the two, none of which could be tested. The change may lie in any."""
    after: _Release


def alike(one: Outcome, other: Outcome) -> bool:
    """The same status and cause. Not the frame, since code moves between releases."""
    return one.status == other.status == "pass" or symptom(one)[:2] == symptom(other)[:2]


def first_change(
    releases: Sequence[_Release], unchanged: Callable[[_Release], bool | None]
) -> Change[_Release]:
    """Bisect between two ends that differ. `unchanged` gives None for a release it cannot test."""
    low, high = 0, len(releases) - 1
    skipped: set[int] = set()
    while untried := [place for place in range(low + 1, high) if place not in skipped]:
        place = untried[len(untried) // 2]
        answer = unchanged(releases[place])
        if answer is None:
            skipped.add(place)
        elif answer:
            low = place
        else:
            high = place
    return Change(releases[low], releases[low + 1 : high], releases[high])
