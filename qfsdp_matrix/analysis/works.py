"""What "works" means, for every command and view."""

from collections.abc import Mapping

from qfsdp_matrix.results.cells import WORST_FIRST, Results, Status
from qfsdp_matrix.results.ids import Case

FOUNDATION = "forward"
"""Nothing works on a model whose outputs are wrong."""

USES = {
    "infer": ("inference",),
    "train": ("backward", "optimizer", "training_loop"),
    "checkpoint": ("state_dict", "checkpoint", "reshard", "resume"),
}
_ADDED_IN = {"training_loop": 2, "resume": 2}
"""The version of the suite that first had a check."""
_MOST = 0.7  # an output head and an embedding that stay float leave more than this


def status(use: str, checks: Mapping[str, Status], suite: int) -> Status:
    """The worst status among a case's checks for a use. One that did not run is `untested`."""
    needed = [check for check in (FOUNDATION, *USES[use]) if _ADDED_IN.get(check, 1) <= suite]
    return min((checks.get(check, "untested") for check in needed), key=WORST_FIRST.index)


def partly_quantized(results: Results) -> dict[Case, float]:
    """The cases whose passes cover much less than the model, with the share that they cover."""
    return {
        cell.case: share
        for cell in results.cells
        if isinstance(share := cell.metrics.get("quantized_fraction"), int | float)
        and share < _MOST
        and cell.status == "pass"
        and cell.backend != results.run.roles.control
    }
