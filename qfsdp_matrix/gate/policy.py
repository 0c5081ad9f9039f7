"""Decides whether results are a regression from a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.gate.waivers import Waiver
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import OUT_OF_MEMORY, RED, Cell, Results
from qfsdp_matrix.results.signatures import symptom

Kind = Literal[
    "misfit",
    "regression",
    "figure",
    "new_pass",
    "changed",
    "new_cell",
    "other_check",
    "other_figure",
    "dropped",
]

FIGURES = {
    "quantization_error": 1.1,
    "bytes_per_rank": 1.05,
    "bytes_gathered": 1.05,
    "quantized_fraction": 0.99,
}
"""The factor past which each is worse. docs/gate.md has the noise that these stand above."""


@dataclass(frozen=True)
class Change:
    kind: Kind
    old: Cell | None
    new: Cell | None
    waiver: Waiver | None = None
    figure: str = ""

    @property
    def cell(self) -> Cell:
        cell = self.new or self.old
        assert cell
        return cell

    @property
    def figures(self) -> str:
        assert self.old and self.new
        was, now = (cell.metrics.get(self.figure) for cell in (self.old, self.new))
        return f"{self.figure} {was} -> {now}".replace("None", "no number")

    @property
    def broken_calls(self) -> list[str]:
        return _broken_calls(self.old, self.new) if self.old and self.new else []

    def fails(self, strict: bool) -> bool:
        if self.waiver:
            return False
        silent = self.kind == "new_cell" and self.cell.status == "wrong"
        is_news = silent or self.kind == "new_pass"
        return self.kind in ("misfit", "regression", "figure") or (strict and is_news)


@dataclass
class Decision:
    baseline: Results
    results: Results
    strict: bool
    only: Sequence[str]
    scope: set[str] = field(default_factory=set)
    """The ids of the cells that were compared."""
    changes: list[Change] = field(default_factory=list)
    unfit: list[str] = field(default_factory=list)
    """Why the run as a whole cannot pass."""
    idle_waivers: list[tuple[Waiver, str]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.unfit) or any(change.fails(self.strict) for change in self.changes)

    @property
    def cannot_tell(self) -> bool:
        return any(change.kind == "misfit" and not change.waiver for change in self.changes)


def _progress(cell: Cell) -> int:
    """How many of its stages the cell got through."""
    building = ["shard", "quantize"] if cell.order == "after" else ["quantize", "shard"]
    stages = [None, "import", "launch", "reference", *building]
    return stages.index(cell.stage) if cell.stage in stages else len(stages)


def _stopped_running(old: Cell, new: Cell) -> bool:
    """For a cell that is now `untested`. Otherwise it runs further than we can judge here."""
    never_began = new.stage in (None, "import", "launch")
    return never_began or new.message.startswith(OUT_OF_MEMORY) or _progress(new) < _progress(old)


def _broken_calls(old: Cell, new: Cell) -> list[str]:
    """An op cell has several calls, and one that is red already must not hide the others."""
    failed_before = old.metrics.get("failing_calls")
    if not isinstance(failed_before, list):
        if old.status != "untested" or "needed_by" not in old.metrics:
            return []
        failed_before = []  # every call ran, with nothing to compare its result to
    failing = new.metrics.get("failing_calls")
    return [c for c in failing if c not in failed_before] if isinstance(failing, list) else []


def classify(old: Cell | None, new: Cell | None) -> Kind | None:
    # A red cell that was not run could have turned silent, so it is missed as much as a pass.
    if new is None or new.status == "harness_error":
        return "regression"
    if new.is_misfit or (old and old.is_misfit):
        return "misfit"
    if old is None:
        return "new_cell"
    if old.status == "pass":
        return None if new.status == "pass" else "regression"
    if new.status == "wrong" and old.status != "wrong":
        return "regression"
    if new.status == "untested" and old.status in RED | {"unsupported"}:
        return "regression" if _stopped_running(old, new) else "changed"
    if _broken_calls(old, new):
        return "regression"
    if new.status == "pass":
        return "new_pass"
    return None if (symptom(old), old.stage) == (symptom(new), new.stage) else "changed"


def _worse_figures(old: Cell, new: Cell) -> Iterator[str]:
    for name, factor in FIGURES.items():
        was, now = old.metrics.get(name), new.metrics.get(name)
        if isinstance(was, int | float) and isinstance(now, int | float):
            limit = was * factor
            if now > limit + 1e-6 if factor > 1 else now < limit:
                yield name
        elif name in old.metrics or (name in new.metrics and not isinstance(now, int | float)):
            yield name  # with no number on one side, nothing shows that it is no worse


def _is_dropped(cell: Cell, baseline: Results, results: Results) -> bool:
    """Whether the baseline has the cell only because its profile is of an earlier release."""
    then, now = (
        any(ids.matches(pattern, cell.id) for pattern in side.run.dropped)
        for side in (baseline, results)
    )
    return now and not then and baseline.run.profile == results.run.profile


def _has_another_check(old: Cell, new: Cell, baseline: Results, results: Results) -> bool:
    """Whether this release's check may have turned the cell red, and not the backend."""
    then, now = (side.run.checks.get(old.check, 1) for side in (baseline, results))
    return then != now and new.status in RED and new.stage == new.check


def compare(
    old: Cell | None,
    new: Cell | None,
    baseline: Results,
    results: Results,
    waivers: Sequence[Waiver],
) -> list[Change]:
    """The whole policy for one cell."""
    cell, environment = new or old, results.environment
    assert cell

    def waiver_for(what: str) -> Waiver | None:
        return next((w for w in waivers if w.excuses(cell.id, what, environment)), None)

    if new is None and _is_dropped(cell, baseline, results):
        return [Change("dropped", old, new)]
    kind = classify(old, new)
    if kind == "misfit":
        return [Change(kind, old, new, waiver_for("untested"))]
    if kind == "regression" and old and new and _has_another_check(old, new, baseline, results):
        return [Change("other_check", old, new)]
    if kind:
        return [Change(kind, old, new, waiver_for(new.status if new else "missing"))]
    if not (old and new and new.status == "pass"):
        return []
    figures = _worse_figures(old, new)
    if (baseline.run.seed, baseline.run.suite) != (results.run.seed, results.run.suite):
        return [Change("other_figure", old, new, None, name) for name in figures]
    return [Change("figure", old, new, waiver_for(name), name) for name in figures]


def require_it_ran(cells: Sequence[Cell], control: str, named: bool) -> None:
    """Two runs in which a backend never ran agree, and that says nothing of it."""
    backends = {cell.backend for cell in cells}
    ran = {c.backend for c in cells if c.status != "untested" and c.stage != "import"}
    judged = backends - {control} or backends
    for cell in cells:
        # Beside others that ran, one that is just not installed is not what is being judged.
        if cell.backend in judged - ran and (named or cell.stage == "import" or not judged & ran):
            reason = cell.message.partition("\n")[0] or cell.status
            raise UsageError(
                f"{cell.backend} never ran, in the baseline or in the results: {reason}."
                " See `qfsdp-matrix doctor`, or judge another with --backend"
            )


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

    decision = Decision(baseline, results, strict, only)
    if not results.cells:
        decision.unfit.append("The run is empty.")
    elif not results.complete:
        decision.unfit.append(
            "The run is unfinished. Finish it with --resume, or merge every part."
        )
    for name in (cell_id for cell_id in old | new if cell_id in scope):
        decision.changes += compare(old.get(name), new.get(name), baseline, results, waivers)
    scope -= {change.cell.id for change in decision.changes if change.kind == "dropped"}
    decision.scope = scope
    if not decision.failed:
        if not scope:
            raise UsageError("the profile no longer has any of these cells, so none was compared")
        judged = [cell for run in (results, baseline) for cell in run.cells if cell.id in scope]
        require_it_ran(judged, results.run.roles.control, named=bool(only))
    for waiver in waivers:
        if not any(ids.matches(waiver.id, cell_id) for cell_id in old | new):
            decision.idle_waivers.append((waiver, "matches no cell"))
        elif not waiver.when.holds(results.environment):
            decision.idle_waivers.append((waiver, "is for another environment"))
        elif not any(change.waiver is waiver for change in decision.changes):
            decision.idle_waivers.append((waiver, "matches no change"))
    return decision


def as_test(
    old: Cell | None, new: Cell, baseline: Results, results: Results, waivers: Sequence[Waiver]
) -> tuple[Literal["pass", "xfail", "skip", "fail"], Change | None]:
    """The same policy for one cell as a test. A red cell that no baseline knows fails too."""
    changes = compare(old, new, baseline, results, waivers)
    for change in changes:
        if change.fails(strict=False) or (old is None and new.status in RED and not change.waiver):
            return "fail", change
    excused = (c for c in changes if c.waiver and (c.figure or new.status != "pass"))
    if waived := next(excused, None):
        return "xfail", waived
    if new.status == "pass":
        return "pass", None
    return "skip" if old is None or new.status == "untested" else "xfail", None
