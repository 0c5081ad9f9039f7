"""Finds the first release whose outcome differs from the oldest one's."""

from collections.abc import Callable, Sequence

from packaging.version import Version

from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.results.signatures import symptom


def alike(one: Outcome, other: Outcome) -> bool:
    """The same status and cause. Not the frame, since code moves between releases."""
    return one.status == other.status == "pass" or symptom(one)[:2] == symptom(other)[:2]


def first_change(
    releases: Sequence[Version], unchanged: Callable[[Version], bool | None]
) -> Sequence[Version]:
    """Bisect between two ends that differ. `unchanged` gives None for a release it cannot test.

    It returns the last release that is unchanged, the first that is not, and any between them.
    """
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
    return releases[low : high + 1]
