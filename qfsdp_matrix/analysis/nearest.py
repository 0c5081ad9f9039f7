"""Finds the set-ups that passed and are closest to one that did not."""

import re
from collections.abc import Iterator

from qfsdp_matrix.analysis.works import FOUNDATION
from qfsdp_matrix.results.cells import Cell, Results
from qfsdp_matrix.results.ids import case_id

_Setup = tuple[str, str, str | None, str | None]
_FORMATS = {"4-bit": r"int4|nf4|fp4|intx|qat", "int8": r"int8", "fp8": r"fp8|float8"}


def _setup(cell: Cell) -> _Setup:
    return cell.backend, cell.recipe, cell.fsdp, cell.order


class Neighbours:
    def __init__(self, results: Results) -> None:
        cells, roles = results.cells, results.run.roles
        broken = {case_id(c.id) for c in cells if c.check == FOUNDATION and c.status != "pass"}
        self._passed = {
            (_setup(cell), cell.scenario, cell.check): cell
            for cell in cells
            if cell.status == "pass"
            and cell.backend != roles.control
            and case_id(cell.id) not in broken
        }
        self._setups = sorted({setup for setup, _, _ in self._passed}, key=str)
        self._silent = {
            _setup(c) for c in cells if c.status == "wrong" and c.scenario == roles.scenario
        }
        self._smaller = {
            _setup(cell)[:2]
            for cell in cells
            if cell.metrics.get("bytes_per_rank", 0)
            < 0.9 * cell.metrics.get("float_bytes_per_rank", 0)
        }
        self._ranked: dict[_Setup, list[_Setup]] = {}

    def of(self, cell: Cell) -> Iterator[Cell]:
        """Cells of the same scenario and check that passed, nearest first."""
        origin = _setup(cell)
        if origin not in self._ranked:
            self._ranked[origin] = sorted(self._setups, key=lambda s: self._distance(origin, s))
        for setup in self._ranked[origin]:
            if found := self._passed.get((setup, cell.scenario, cell.check)):
                yield found

    def _distance(self, origin: _Setup, other: _Setup) -> int:
        backend, recipe, fsdp, order = (a != b for a, b in zip(origin, other, strict=True))
        formats = [
            {name for name, pattern in _FORMATS.items() if re.search(pattern, setup[1])}
            for setup in (origin, other)
        ]
        # A recipe that trains float weights, or only simulates a format, serves another purpose.
        trains = [bool(re.search("training|all_gather|qat", setup[1])) for setup in (origin, other)]
        saves_less = not trains[0] and other[:2] not in self._smaller
        return (
            order
            + 2 * fsdp
            + 3 * backend
            + 2 * (other in self._silent)
            + (backend or recipe)
            * (4 + 4 * (formats[0] != formats[1]) + 5 * (trains[0] != trains[1]) + 3 * saves_less)
        )
