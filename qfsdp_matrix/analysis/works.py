"""What "works" means, for every command and view."""

from collections.abc import Mapping

from qfsdp_matrix.results.cells import WORST_FIRST, Status

FOUNDATION = "forward"
"""Nothing works on a model whose outputs are wrong."""

USES = {
    "infer": ("inference",),
    "train": ("backward", "optimizer"),
    "checkpoint": ("state_dict", "checkpoint", "reshard"),
}


def status(use: str, checks: Mapping[str, Status]) -> Status:
    """The worst status among a case's checks for a use. One that did not run is `untested`."""
    needed = (checks.get(check, "untested") for check in (FOUNDATION, *USES[use]))
    return min(needed, key=WORST_FIRST.index)
