"""Fills in what the files of earlier releases did not record, as they are read."""

import re
from collections import defaultdict

from qfsdp_matrix.results.cells import Cell, Claims, Results

_SETUP = re.compile(r" \(fsdp\d, quantized .*\)$")  # how causes end in runs of suite version 1
_SAVES = 0.95


def upgrade(results: Results) -> None:
    recipes: dict[str, list[Cell]] = defaultdict(list)
    for cell in results.cells:
        recipes[cell.recipe_id].append(cell)
        if cell.cause:
            cell.cause = _SETUP.sub("", cell.cause)
    for name, cells in recipes.items():
        if name not in results.run.recipes:
            results.run.recipes[name] = _claims(cells)
    if not results.run.packages:
        results.run.packages = _owners(results)


def _claims(cells: list[Cell]) -> Claims:
    checks = {cell.check for cell in cells}
    passed = [cell.metrics for cell in cells if cell.status == "pass"]
    shares = [
        each.get("bytes_per_rank", 0) / each["float_bytes_per_rank"]
        for each in passed
        if each.get("float_bytes_per_rank")
    ]
    saves = min(shares, default=0) < _SAVES
    # Only frozen recipes have `adapter_resume`, which came with `resume`.
    frozen = "adapter_resume" in checks or (saves and "resume" not in checks)
    return Claims(trainable=not frozen, saves_memory=saves)


def _owners(results: Results) -> dict[str, list[str]]:
    """A backend or a scenario is named after its package. A user's files may use any other."""
    users = {cell.backend for cell in results.cells}
    users.update(*((cell.scenario or "").split("+") for cell in results.cells))
    has_own_files = results.environment.adapters or results.environment.model
    owners: dict[str, list[str]] = defaultdict(list)
    for package in sorted(results.environment.packages.keys() - {"torch", "qfsdp-matrix"}):
        named = sorted(user for user in users if user and user in package)
        for owner in named or ([] if has_own_files else [package]):
            owners[owner].append(package)
    return dict(owners)
