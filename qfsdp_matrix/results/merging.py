"""Joins the parts of a split run."""

from pathlib import Path

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell, Results
from qfsdp_matrix.results.signatures import symptom


def _require_alike(earlier: Cell, cell: Cell, path: Path) -> None:
    """In all that the gate reads, or the order of the arguments would decide the gate."""
    theirs, ours = (
        {"status": c.status, "stage": c.stage, "cause": symptom(c), **c.metrics}
        for c in (earlier, cell)
    )
    for name in theirs | ours:
        # `error` is a passing cell's rounding noise, which a record drops.
        if name != "error" and theirs.get(name, "absent") != ours.get(name, "absent"):
            raise UsageError(
                f"the parts conflict: the {name} of {cell.id} is {ours.get(name)} in {path},"
                f" and {theirs.get(name)} in an earlier part"
            )


def merge(parts: dict[Path, Results]) -> Results:
    first, *_ = parts.values()
    cells: dict[str, Cell] = {}
    merged = first.environment.model_copy()
    for path, part in parts.items():
        # CI jobs land on processors of different names. Only their features can change a status.
        environment = part.environment.model_copy(update={"cpu": merged.cpu})
        if not (first.run.split or part.run.split):  # a backend may need an environment of its own
            environment.packages = merged.packages | environment.packages
            merged.packages = environment.packages | merged.packages
        changes = merged.differences(environment)
        facts = "seed", "suite", "checks", "files"
        changes += [f for f in facts if getattr(part.run, f) != getattr(first.run, f)]
        if changes:
            raise UsageError(
                f"{path} and an earlier part ran on different stacks: {'; '.join(changes)}"
            )
        for cell in part.cells:
            _require_alike(cells.setdefault(cell.id, cell), cell, path)
    every, plan = parts.values(), first.run.plan
    of_one_plan = plan and all(part.run.plan == plan for part in every)
    if of_one_plan and any(part.run.split or not part.complete for part in every):
        complete = ids.digest(cells) == plan
    elif any(part.run.split for part in every):
        raise UsageError(
            "these are parts of different selections; give each job the same arguments"
        )
    else:
        complete = all(part.complete for part in every)
        plan = ids.digest(cells) if complete else None
    seconds = round(sum(part.run.seconds for part in every), 1)
    planned = len(cells) if complete else None
    run = first.run.model_copy(
        update={"plan": plan, "planned": planned, "split": None, "seconds": seconds}
    )
    run.recipes = {k: v for part in every for k, v in part.run.recipes.items()}
    run.dropped = list(dict.fromkeys(pattern for part in every for pattern in part.run.dropped))
    ordered = sorted(cells.values(), key=lambda cell: ids.case_id(cell.id))
    return Results(
        complete=complete,
        environment=merged,
        run=run,
        cells=ordered,
        scripts={k: v for part in every for k, v in part.scripts.items()},
        snippets={k: v for part in every for k, v in part.snippets.items()},
    )
