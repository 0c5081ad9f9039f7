"""Decides whether results are a regression from a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from qfsdp_matrix.analysis.waivers import Waiver
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import LOUD, RED, Cell, Environment, Results
from qfsdp_matrix.results.signatures import symptom

Kind = Literal["regression", "new_pass", "changed", "new_cell"]


@dataclass(frozen=True)
class Change:
    kind: Kind
    old: Cell | None
    new: Cell | None
    waiver: Waiver | None = None

    @property
    def cell(self) -> Cell:
        cell = self.new or self.old
        assert cell
        return cell


@dataclass
class Decision:
    baseline: Results
    results: Results
    strict: bool
    only: Sequence[str]
    compared: int = 0
    changes: list[Change] = field(default_factory=list)
    unfit: list[str] = field(default_factory=list)
    """Why the run as a whole cannot pass."""
    idle_waivers: list[tuple[Waiver, str]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        failing = ("regression", "new_pass") if self.strict else ("regression",)
        return bool(self.unfit) or any(c.kind in failing and not c.waiver for c in self.changes)


def classify(old: Cell | None, new: Cell | None) -> Kind | None:
    # A red cell that was not run could have turned silent, so it is missed as much as a pass.
    if new is None or new.status == "harness_error":
        return "regression"
    if old is None:
        return "new_cell"
    if old.status == "pass":
        return None if new.status == "pass" else "regression"
    if new.status == "wrong" and old.status in LOUD | {"unsupported"}:
        return "regression"
    if new.status == "pass":
        return "new_pass"
    return None if (symptom(old), old.stage) == (symptom(new), new.stage) else "changed"


def require_comparable(baseline: Results, results: Results) -> None:
    for fact in ("device", "model"):
        old, new = (getattr(run.environment, fact) or "built-in" for run in (baseline, results))
        if old != new:
            raise UsageError(
                f"cannot compare different {fact}s: the baseline's is {old} and the results' is"
                f" {new}. Record a baseline with the same --{fact}"
            )
    if not (baseline.complete and baseline.cells):
        raise UsageError("the baseline is empty or unfinished, so it cannot vouch for a run")


def decide(
    baseline: Results,
    results: Results,
    waivers: Sequence[Waiver] = (),
    only: Sequence[str] = (),
    strict: bool = False,
) -> Decision:
    require_comparable(baseline, results)
    old, new = ({cell.id: cell for cell in run.cells} for run in (baseline, results))
    scope = set() if only else old.keys() | new.keys()
    for pattern in only:
        if not ids.select(pattern, old):
            raise unknown("baseline cell or pattern", pattern, ids.prefixes(old, pattern))
        scope.update(ids.select(pattern, old | new))
    scope.update(cell.id for cell in results.cells if cell.status == "harness_error")

    decision = Decision(baseline, results, strict, only, compared=len(scope))
    if not results.cells:
        decision.unfit.append("The run is empty.")
    elif not results.complete:
        decision.unfit.append(
            "The run is unfinished. Finish it with --resume, or merge every part."
        )
    environment = results.environment
    for cell_id in old | new:
        if cell_id in scope and (kind := classify(old.get(cell_id), new.get(cell_id))):
            status = new[cell_id].status if cell_id in new else "missing"
            waiver = next((w for w in waivers if w.excuses(cell_id, status, environment)), None)
            decision.changes.append(Change(kind, old.get(cell_id), new.get(cell_id), waiver))
    for waiver in waivers:
        if not any(ids.matches(waiver.id, cell_id) for cell_id in old | new):
            decision.idle_waivers.append((waiver, "matches no cell"))
        elif not waiver.when.holds(environment):
            decision.idle_waivers.append((waiver, "is for another environment"))
        elif not any(change.waiver is waiver for change in decision.changes):
            decision.idle_waivers.append((waiver, "matches no change"))
    return decision


def as_test(
    old: Cell | None, new: Cell, waivers: Sequence[Waiver], environment: Environment
) -> tuple[Literal["pass", "xfail", "skip", "fail"], Waiver | None]:
    """The same policy for one cell as a test. A red cell that no baseline knows fails too."""
    if new.status == "pass":
        return "pass", None
    if waiver := next((w for w in waivers if w.excuses(new.id, new.status, environment)), None):
        return "xfail", waiver
    if classify(old, new) == "regression" or (old is None and new.status in RED):
        return "fail", None
    return "skip" if old is None or new.status == "untested" else "xfail", None
