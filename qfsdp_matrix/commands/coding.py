"""Adds to results the code that their readers cannot make: scripts, and lines to paste."""

import ast
import multiprocessing
import os
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from qfsdp_matrix.analysis import works
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.results.cells import RED, Results
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.results.privacy import scrub
from qfsdp_matrix.runner import lifetime

_Piece = tuple[Case, str | None]
"""A case, and for a script its check."""
_matrix: Matrix


def add_code(results: Results, matrix: Matrix) -> list[str]:
    """What it lacks. Returns a line for each reason that a piece was left out."""
    todo = [piece for piece in _lacking(results) if piece[0] in matrix.plan]
    if not todo or results.run.seed != matrix.selection.seed:
        return []
    # In other processes, since making some of them imports libraries that patch torch.
    count = min(len(todo), os.cpu_count() or 1, 8)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (matrix,))
    problems = {}
    try:
        for (case, check), (text, problem) in zip(todo, pool.map(_make, todo), strict=True):
            name = case.cell(check) if check else case.id
            if problem:
                problems[problem] = f"The results hold no code for {name}: {problem}"
            else:
                (results.scripts if check else results.snippets)[name] = text
    finally:
        pool.shutdown(cancel_futures=True)
    return list(problems.values())


def _lacking(results: Results) -> list[_Piece]:
    pieces: list[_Piece] = [
        (each.case, None)
        for each in works.assess(results).values()
        if any(map(each.works_for, works.PURPOSES)) and each.case.id not in results.snippets
    ]
    if not results.environment.model:  # a script has one of the suite's models
        cells = (finding.scripted(results) for finding in findings(results))
        pieces += [
            (c.case, c.check) for c in cells if c.status in RED and c.id not in results.scripts
        ]
    return pieces


def _start(matrix: Matrix) -> None:
    global _matrix
    _matrix = matrix
    lifetime.detach(Path(os.devnull), signal.SIGKILL)


def _make(piece: _Piece) -> tuple[str, str]:
    case, check = piece
    try:
        text = _matrix.script(case, check) if check else _matrix.snippet(case)
    except Exception as error:
        return "", scrub(repr(error))
    if case.backend in _matrix.given and _names_something_private(text):
        return "", "the adapter's source names a folder, a host or a user; `repro` writes it whole"
    return text, ""


def _names_something_private(code: str) -> bool:
    values = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
    texts = {*(value for value in values if isinstance(value, str)), *re.findall("#.*", code)}
    return any(scrub(text) != text for text in texts)
