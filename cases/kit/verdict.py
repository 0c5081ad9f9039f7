"""Compares numbers, and reports the first mismatch.

A mismatch never raises: a rank that left a check early would strand its peers in a collective.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

# Right fp32 results differ by up to 7e-7, and a fault of 1e-3 must be caught.
_FLOOR = 1e-4
_BELOW_INT8 = 2**-7
# A gradient that is zero but for rounding, like a key bias's, is judged against this share of
# the typical one.
NEGLIGIBLE = 1e-3
NOT_FINITE = "the reference is not finite"


def tolerance(dtype: torch.dtype, reordered: bool) -> float:
    """The relative L2 error allowed.

    The same kernels on the same data give the same bits, so outputs get a quarter of the dtype's
    epsilon. Values that are summed in another order get three times it, but never as much as
    int8's own error.
    """
    eps = torch.finfo(dtype).eps
    return max(_FLOOR, min(3 * eps, _BELOW_INT8) if reordered else eps / 4)


def distance(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """Relative L2 error. `floor` is the least root-mean-square that the divisor may have."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    gap = float((actual - expected).norm())
    size = max(float(expected.norm()), floor * expected.numel() ** 0.5 if floor else 0.0)
    return gap and (gap / size if size and math.isfinite(gap) else math.inf)


@dataclass
class Verdict:
    status: Literal["pass", "wrong", "error", "unsupported", "untested"] = "pass"
    cause: str = ""
    message: str = ""
    stage: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    closest: tuple[float, float] | None = None
    """The error and the tolerance of the comparison that came nearest to failing."""
    faults: dict[str, str] = field(default_factory=dict)
    """The first message of every cause, since the platform's fault may come before a library's."""

    def wrong(self, cause: str, detail: str, stage: str | None = None) -> None:
        """`cause` names the kind of fault, and `detail` says what differed and by how much."""
        self.faults.setdefault(cause, f"{cause}: {detail}")
        if self.status != "wrong":
            self.status, self.cause, self.stage = "wrong", cause, stage
            self.message = f"{cause}: {detail}"

    def error(self, message: str) -> None:
        if self.status != "wrong":
            self.status, self.message = "error", message

    def unsupported(self, reason: str) -> None:
        if self.status != "wrong":
            self.status, self.message, self.stage = "unsupported", reason, "reference"

    def untested(self, reason: str) -> None:
        if self.status == "pass":
            self.status, self.message = "untested", reason

    def add(self, later: "Verdict") -> None:
        """Take in a verdict that was reached apart, and whose faults rank after this one's."""
        if later.closest:
            self._note(*later.closest)
        if later.status == "wrong":
            self.wrong(later.cause, later.message.removeprefix(f"{later.cause}: "), later.stage)
        self.faults |= {k: v for k, v in later.faults.items() if k not in self.faults}
        if later.status == "untested":
            self.untested(later.message)

    def _note(self, error: float, allowed: float) -> None:
        nearer = not self.closest or error / allowed > self.closest[0] / self.closest[1]
        if nearer and self.status != "wrong":
            self.closest = error, allowed

    def compare(
        self,
        cause: str,
        what: str,
        actual: Tensor,
        expected: Tensor,
        allowed: float,
        floor: float = 0.0,
    ) -> None:
        if cause in self.faults:
            return
        error = distance(actual, expected, floor)
        self._note(error, allowed)
        if actual.shape != expected.shape:
            self.wrong(cause, f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
        elif not expected.double().isfinite().all():
            detail = f"{what} holds NaN or Inf without FSDP too"
            self.wrong(NOT_FINITE, detail, "reference")
        elif not actual.double().isfinite().all():
            self.wrong(cause, f"{what} holds NaN or Inf")
        elif error > allowed:
            self.wrong(
                cause, f"{what} is off by {error:.2g} (relative L2; tolerance {allowed:.2g})"
            )
