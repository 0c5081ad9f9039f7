"""The page's bars: what each format holds, against one baseline."""

from typing import Any

from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.table import PLAIN, Table, worst
from qfsdp_matrix.analysis.works import Assessment

_BITS = 32  # the suite's float model is float32


def bars(table: Table) -> list[dict[str, Any]]:
    """One for each format that quantizes weights, the smallest first.

    A recipe's own float model may be bfloat16, so bits are counted against the control's.
    """
    measured = [
        each
        for each in table.assessments.values()
        if each.metric("bytes_per_rank")
        if (setup := table.setup_of(each.case)).way == PLAIN and not setup.options
    ]
    floats = {
        (each.claims.trainable, each.case.world_size): each.metric("bytes_per_rank")
        for each in measured
        if each.case.backend == table.roles.control and not table.results.environment.model
    }
    found: dict[str, dict[str, Any]] = {}
    for each in sorted(measured, key=lambda each: _preference(each, table)):
        recipe, held = each.cells[0].recipe_id, each.metric("bytes_per_rank") or 0
        if each.claims.quantizes and each.case.backend != table.roles.control:
            baseline = floats.get((each.claims.trainable, each.case.world_size))
            bar = {
                "case": each.case.id,
                "name": words.for_recipe(recipe),
                "bytes": held,
                "bits": baseline and round(_BITS * held / baseline, 1),
                "error": each.metric("quantization_error"),
            }
            found.setdefault(recipe, bar)
    return sorted(found.values(), key=lambda bar: (bar["bits"] or 0, bar["bytes"]))


def _preference(each: Assessment, table: Table) -> tuple[int, bool, bool]:
    """The set-up that fares best speaks for its format: as it is if it can, and under FSDP2."""
    row = table.row(table.setup_of(each.case))
    mark = worst(row.fixed if each.is_fixed else row.marks)
    return -mark.rank, each.is_fixed, each.case.fsdp != "fsdp2"
