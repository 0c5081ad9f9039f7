"""Joins the parts of a split run."""

from pathlib import Path

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell, Results


def merge(parts: dict[Path, Results]) -> Results:
    (first_path, first), *_ = parts.items()
    cells: dict[str, Cell] = {}
    for path, part in parts.items():
        # CI jobs land on processors of different names. Only their features can change a status.
        environment = part.environment.model_copy(update={"cpu": first.environment.cpu})
        changes = first.environment.differences(environment)
        changes += [
            f for f in ("seed", "suite", "files") if getattr(part.run, f) != getattr(first.run, f)
        ]
        if changes:
            raise UsageError(
                f"{first_path} and {path} ran on different stacks: {'; '.join(changes)}"
            )
        for cell in part.cells:
            if (other := cells.setdefault(cell.id, cell)).status != cell.status:
                raise UsageError(
                    f"the parts conflict: {cell.id} is {cell.status} in {path},"
                    f" and {other.status} in an earlier part"
                )
    plan: str | None
    plans = {part.run.plan for part in parts.values()}
    if (
        len(plans) == 1
        and first.run.plan
        and any(part.run.split or not part.complete for part in parts.values())
    ):
        plan, complete = first.run.plan, ids.digest(cells) == first.run.plan
    elif any(part.run.split for part in parts.values()):
        raise UsageError(
            "these are parts of different selections; give each job the same arguments"
        )
    else:
        complete = all(part.complete for part in parts.values())
        plan = ids.digest(cells) if complete else None
    seconds = round(sum(part.run.seconds for part in parts.values()), 1)
    planned = len(cells) if complete else None
    run = first.run.model_copy(
        update={"plan": plan, "planned": planned, "split": None, "seconds": seconds}
    )
    every = parts.values()
    run.recipes = {k: v for part in every for k, v in part.run.recipes.items()}
    ordered = sorted(cells.values(), key=lambda cell: ids.case_id(cell.id))
    return Results(
        complete=complete,
        environment=first.environment,
        run=run,
        cells=ordered,
        scripts={k: v for part in every for k, v in part.scripts.items()},
        snippets={k: v for part in every for k, v in part.snippets.items()},
    )
