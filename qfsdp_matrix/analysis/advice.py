"""What to do about a row. Advice is always a case that passed, with the row's options or more."""

import re
from collections import defaultdict
from dataclasses import dataclass

from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.table import AFTER, COLUMNS, Marks, Row, SetUp, Table, worst
from qfsdp_matrix.analysis.works import Assessment, key
from qfsdp_matrix.results.cells import Cell

_FORMATS = (r"int4|nf4|fp4|intx|qat|qlora|w4", r"int8", r"fp8|float8")
_DOING = {"adapters": "resumes from the adapters alone"}


@dataclass(frozen=True)
class Advice:
    text: str
    evidence: Assessment
    columns: list[str]
    """Those that passed there."""


class Adviser:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._alike: dict[tuple[str, frozenset[str]], list[SetUp]] = defaultdict(list)
        for setup in (setup for own in table.setups.values() for setup in own):
            if not setup.recipe.startswith(f"{table.roles.control}/"):
                self._alike[setup.way, setup.options - {AFTER}].append(setup)
        self._given: dict[SetUp, list[Advice]] = {}
        self._sound: dict[tuple[str, frozenset[str]], list[tuple[SetUp, Advice]]] = {}

    def of(self, row: Row) -> list[Advice]:
        if row.setup not in self._given:
            self._given[row.setup] = self._advise(row)
        return self._given[row.setup]

    def _advise(self, row: Row) -> list[Advice]:
        """`fix` if it helps and, unless that is the end of it, the nearest set-up that works."""
        if worst(row.marks).works:
            return [self._advice("Use it as it is.", row.marks)]
        if worst(row.fixed).works:
            return [self._advice("Run it with fix, and all of this works.", row.fixed)]
        found = []
        passed = [column for column, mark in row.fixed.items() if mark.works]
        if "shards" in passed and not worst(row.marks, passed).works:
            text = f"With fix it {words.listed([_DOING.get(name, name) for name in passed])}."
            found.append(self._advice(text, row.fixed))
        is_red = worst(row.marks).is_red or worst(row.fixed).is_red
        if is_red and row.setup in self._table.beside(row.setup):
            found += self._nearest(row.setup)
        return found

    def passing(self, cell: Cell) -> list[Cell]:
        """The same check, where it passed in what is advised for the cell's row."""
        row = self._table.row(self._table.setup_of(cell.case)) if cell.fsdp else None
        found = []
        for advice in self.of(row) if row else ():
            if any(cell.check in COLUMNS[column] for column in advice.columns):
                same = (other for other in advice.evidence.cells if other.check == cell.check)
                found += [other for other in same if other.status == "pass"][:1]
        return found

    def _advice(self, text: str, marks: Marks) -> Advice:
        passed = {column: mark.cell for column, mark in marks.items() if mark.works and mark.cell}
        return Advice(text, self._table.assessments[key(passed["shards"].case)], list(passed))

    def _nearest(self, origin: SetUp) -> list[Advice]:
        meant = self._table.results.run.recipes[origin.recipe]

        def serves(other: SetUp, evidence: Assessment) -> bool:
            """Another format must be for the same purpose, save as much, and be nowhere wrong."""
            claims = evidence.claims
            alike = (meant.trainable, meant.quantizes) == (claims.trainable, claims.quantizes)
            fits = alike and claims.saves_memory >= meant.saves_memory and not evidence.silent
            return fits or other.recipe == origin.recipe

        sound = [pair for pair in self._working(origin) if serves(pair[0], pair[1].evidence)]
        return [min(sound, key=lambda pair: _distance(origin, pair[0]))[1]] if sound else []

    def _working(self, origin: SetUp) -> list[tuple[SetUp, Advice]]:
        """Every set-up that is run like this one, and in which everything works."""
        scenario = origin.way, origin.options - {AFTER}
        if scenario not in self._sound:
            self._sound[scenario] = [
                (row.setup, self._advice(f"All of this works for {row.setup.name}{end}", marks))
                for row in map(self._table.row, self._alike[scenario])
                for end, marks in ((".", row.marks), (", with fix.", row.fixed))
                if worst(marks).works
            ]
        return self._sound[scenario]


def _distance(origin: SetUp, other: SetUp) -> int:
    """How much a user would have to change."""
    ours, theirs = ([bool(re.search(f, s.recipe)) for f in _FORMATS] for s in (origin, other))
    return (
        2 * (origin.options != other.options)
        + 4 * (origin.fsdp != other.fsdp)
        + 6 * (origin.recipe.partition("/")[0] != other.recipe.partition("/")[0])
        + 8 * (origin.recipe != other.recipe)
        + 8 * (ours != theirs)
    )
