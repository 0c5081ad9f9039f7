"""Names for runs, which do not depend on their place among the others."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from qfsdp_matrix.report.text import plural, stack_line
from qfsdp_matrix.results.cells import Results


def _key(run: Results) -> str:
    statuses = sorted((cell.id, cell.status) for cell in run.cells)
    # Only what a run's record keeps, so that both forms of it have one name.
    facts = run.environment.model_dump_json(exclude_defaults=True), run.run.date, run.run.seed
    digest = hashlib.sha256(repr((facts, statuses)).encode()).hexdigest()[:8]
    torch = run.environment.packages.get("torch", "").partition("+")[0]
    return re.sub(r"[^\w.]+", "-", f"{run.environment.device}-torch{torch}-{digest}")


def names(runs: Sequence[Results]) -> list[tuple[str, str]]:
    """Each run's key, for links, and its label. Both are distinct."""
    seen = Counter[str]()
    keys = []
    for key in map(_key, runs):
        seen[key] += 1
        keys.append(key if seen[key] == 1 else f"{key}-{seen[key]}")
    labels = [_label(run) for run in runs]
    return [
        (key, label if labels.count(label) == 1 else f"{label}, {key}")
        for key, label in zip(keys, labels, strict=True)
    ]


def _label(run: Results) -> str:
    seed = [f"seed {run.run.seed}"] if run.run.seed else []
    facts = [plural(len(run.cells), "cell"), *seed, run.run.date or "no date"]
    return f"{stack_line(run)} ({', '.join(facts)})"
