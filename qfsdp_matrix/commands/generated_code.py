"""Adds to results the code that their readers cannot make: scripts, and lines to paste."""

from collections.abc import Callable, Iterator
from functools import partial

from qfsdp_matrix.analysis import works
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.results.cells import RED, Results
from qfsdp_matrix.results.privacy import scrub


def add_code(results: Results, matrix: Matrix) -> list[str]:
    """Add what the results lack. Returns a line for each reason that a piece was left out."""
    if results.run.seed != matrix.selection.seed:
        return []
    problems = {}
    for table, name, make in _wanted(results, matrix):
        if name in table:
            continue
        try:
            text = make()
        except Exception as error:
            problems[scrub(repr(error))] = name
            continue
        if text:
            table[name] = text
    return [f"The results hold no code for {name}: {why}" for why, name in problems.items()]


def _wanted(
    results: Results, matrix: Matrix
) -> Iterator[tuple[dict[str, str], str, Callable[[], str | None]]]:
    """For each piece of code: the table that it belongs in, its name there, and its maker."""
    for each in works.assess(results).values():
        if each.case in matrix.plan and any(map(each.works_for, works.PURPOSES)):
            yield results.snippets, each.case.id, partial(matrix.snippet, each.case)
    for cell in (finding.scripted(results) for finding in findings(results)):
        # A script has one of the suite's models, so it would not show a fault of a user's.
        if cell.case in matrix.plan and cell.status in RED and not results.environment.model:
            yield results.scripts, cell.id, partial(matrix.script, cell.case, cell.check, cell)
