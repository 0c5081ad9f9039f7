"""The `merge` command: joins the parts of a split run."""

from collections.abc import Sequence
from pathlib import Path

from qfsdp_matrix import ids, output, results_file
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results import Cell, Results


def merge(parts: dict[Path, Results]) -> Results:
    (first_path, first), *_ = parts.items()
    cells: dict[str, Cell] = {}
    for path, part in parts.items():
        # CI jobs land on processors of different names. Only their features can change a status.
        environment = part.environment.model_copy(update={"cpu": first.environment.cpu})
        changes = first.environment.differences(environment)
        changes += [f for f in ("seed", "files") if getattr(part.run, f) != getattr(first.run, f)]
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
    ordered = sorted(cells.values(), key=lambda cell: cell.id.rpartition("/")[0])
    return Results(complete=complete, environment=first.environment, run=run, cells=ordered)


def merge_into(paths: Sequence[Path], folder: Path) -> str:
    parts = {path: results_file.load(path) for path in paths}
    merged = merge(parts)
    lines = []
    with output.Output(folder) as out:
        if archive := output.set_aside(folder):
            lines.append(f"The earlier run in {folder} was moved to {archive}")
        out.publish(merged)
    lines.append(f"{len(merged.cells)} cells merged into {folder / results_file.NAME}")
    if not merged.complete:
        have = {part.run.split for part in parts.values() if part.run.split and part.complete}
        count = max((part.run.split[1] for part in parts.values() if part.run.split), default=0)
        absent = [f"{k}/{count}" for k in range(1, count + 1) if (k, count) not in have]
        lines.append(
            f"Marked unfinished: {', '.join(absent[:20]) or 'a part'} missing or unfinished"
        )
    return "\n".join(lines)
