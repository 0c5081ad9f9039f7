"""The table behind every answer. The commands and the page show its rows, and decide nothing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from qfsdp_matrix.analysis import caveats, words, works
from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.results.cells import Cell, Results
from qfsdp_matrix.results.ids import Case

COLUMNS = {
    "shards": ("forward", "memory"),
    "infers": ("forward", "inference"),
    "trains": ("forward", "backward", "optimizer", "training_loop"),
    "saves": ("state_dict", "checkpoint", works.EXPORT),
    "resumes": ("checkpoint", "reshard", "resume"),
    "adapters": ("adapter_resume",),
}
"""Each works if all of its checks pass. The last is resuming from the LoRA adapters alone."""

RAISES, NOT_RUN, WORKS = "raises", "not run", "works"
SILENT, WORKING = "silently wrong", "working"
MARKS = {
    "wrong numbers": SILENT,
    "wrong checkpoint": SILENT,
    "not sharded": SILENT,
    RAISES: "raising",
    NOT_RUN: NOT_RUN,
    WORKS: WORKING,
}
"""The worst first, each with the kind that a headline counts it as."""
_RANKS = {mark: rank for rank, mark in enumerate(MARKS)}
_WRONG = {
    "memory": "not sharded",
    **dict.fromkeys((*works.USES[works.SAVING], *works.USES[works.ADAPTERS]), "wrong checkpoint"),
}
_HOW = {"crash": "A rank crashes. ", "hang": "It hangs. "}

PLAIN = "plain"
WAYS = ("trainer", "diffusers", "accelerate")
"""The scenarios in which a framework does the sharding. The first that a case has is its way."""
AFTER = "after"
"""The option of quantizing a model that is sharded already. Every other one is a scenario."""


@dataclass(frozen=True)
class SetUp:
    recipe: str
    """As `backend/recipe`."""
    fsdp: str
    way: str = PLAIN
    options: frozenset[str] = frozenset()

    def is_simpler_than(self, other: "SetUp") -> bool:
        return self != other and self.way in (PLAIN, other.way) and self.options <= other.options

    @property
    def how(self) -> str:
        options = words.listed([words.for_scenario(name) for name in sorted(self.options)])
        return words.for_scenario(self.way) + (f", with {options}" if options else "")

    @property
    def name(self) -> str:
        return f"{words.for_recipe(self.recipe)}, under {self.fsdp.upper()}, {self.how}"


@dataclass(frozen=True)
class Mark:
    word: str = NOT_RUN
    cell: Cell | None = None
    """One that shows it."""
    seen_in: SetUp | None = None
    """For a red mark of a set-up that was not run: the simpler one that it comes from."""

    @property
    def rank(self) -> int:
        return _RANKS[self.word]

    @property
    def works(self) -> bool:
        return self.word == WORKS

    @property
    def is_red(self) -> bool:
        return self.word not in (NOT_RUN, WORKS)

    @property
    def why(self) -> str:
        """One sentence, and whose fault it is. Empty if there is nothing to explain."""
        if self.cell is None or self.works:
            return ""
        cell, note = self.cell, note_for(self.cell)
        text = re.split(r"(?<=\.) ", note.cause)[0] if note else cell.summary[:200] or cell.status
        whose = f" The fault is {cell.blame}'s, and a float model has it too." if cell.blame else ""
        return f"{_HOW.get(cell.status, '')}{text[0].upper()}{text[1:].rstrip('.')}.{whose}"


Marks = dict[str, Mark]
"""By column. A column that a format has no use for is left out."""


def worst(marks: Marks, columns: Iterable[str] = COLUMNS) -> Mark:
    own = (marks[column] for column in columns if column in marks)
    return min(own, key=lambda mark: mark.rank, default=Mark())


@dataclass(frozen=True)
class Row:
    setup: SetUp
    marks: Marks
    fixed: Marks
    """With `fix`. Empty where it has nothing to do: it is for weights that are frozen first."""


class Table:
    def __init__(self, results: Results) -> None:
        self.results, self.roles = results, results.run.roles
        self.assessments = works.assess(results)
        self._ran = {(self.setup_of(a.case), a.is_fixed): a for a in self.assessments.values()}
        self._rows: dict[SetUp, Row] = {}
        self.setups: dict[tuple[str, str], dict[SetUp, None]] = defaultdict(dict)
        """By recipe and FSDP version: each one that a cell says something of."""
        for setup, is_fixed in self._ran:
            self.setups[setup.recipe, setup.fsdp][setup] = None
            # A pass with `fix` also speaks for the same set-up with fewer options.
            for options in _subsets(sorted(setup.options)) if is_fixed else ():
                self.setups[setup.recipe, setup.fsdp][replace(setup, options=options)] = None

    def setup_of(self, case: Case) -> SetUp:
        way = next((name for name in WAYS if name in case.scenarios), PLAIN)
        options = {*case.scenarios} - {*WAYS, self.roles.scenario, self.roles.cure}
        if case.order == AFTER:
            options.add(AFTER)
        return SetUp(f"{case.backend}/{case.recipe}", case.fsdp or "", way, frozenset(options))

    def beside(self, setup: SetUp) -> Iterable[SetUp]:
        """Those of the same recipe and FSDP version."""
        return self.setups.get((setup.recipe, setup.fsdp), ())

    def row(self, setup: SetUp) -> Row:
        """For any set-up of a recipe that ran, whether or not it ran like that."""
        if setup not in self._rows:
            simpler = [self.row(s) for s in self.beside(setup) if s.is_simpler_than(setup)]
            marks, fixed = (self._marks(setup, is_fixed, simpler) for is_fixed in (False, True))
            self._rows[setup] = Row(setup, marks, fixed)
        return self._rows[setup]

    def _marks(self, setup: SetUp, is_fixed: bool, simpler: list[Row]) -> Marks:
        """What a cell showed. Failing that, a simpler set-up's red stays, and no green does."""
        claims, ran = self.results.run.recipes[setup.recipe], self._ran.get((setup, is_fixed))
        if is_fixed and not ran and (claims.trainable or AFTER in setup.options):
            return {}
        unused = {"adapters": claims.trainable, "infers": not claims.quantizes}
        wider = self._wider(setup) if is_fixed else None
        marks = {}
        for column in (column for column in COLUMNS if not unused.get(column)):
            mark = _seen(ran, column)
            if mark.word == NOT_RUN:
                mark = _kept(setup, simpler, is_fixed, column) or mark
            if mark.word == NOT_RUN and not ran and (there := _seen(wider, column)).works:
                mark = there
            marks[column] = mark
        return marks

    def _wider(self, setup: SetUp) -> Assessment | None:
        """The run with `fix` that has this set-up's options, and the fewest others."""
        alike = (s for s in self.beside(setup) if s.way == setup.way and (s, True) in self._ran)
        wider = [other for other in alike if other.options > setup.options]
        return self._ran[min(wider, key=lambda s: len(s.options)), True] if wider else None

    def worse_with(self, row: Row) -> list[str]:
        """A sentence for each way in which one more option turns a column red."""
        options: dict[str, list[str]] = defaultdict(list)
        for other in map(self.row, self.beside(row.setup)):
            added = other.setup.options - row.setup.options
            is_next = row.setup.is_simpler_than(other.setup) and len(added) == 1
            if not is_next or other.setup.way != row.setup.way:
                continue
            for lead, ours, theirs in (
                ("", row.marks, other.marks),
                ("With fix, ", row.fixed, other.fixed),
            ):
                mark = worst(theirs, [column for column in ours if not ours[column].is_red])
                if mark.is_red:
                    options[lead + mark.word].append(words.for_scenario(*added))
        order = sorted(options, key=lambda said: (said.startswith("With"), said.endswith(RAISES)))
        return [f"{said.capitalize()} with {words.listed(options[said], 'or')}." for said in order]

    def limits(self, row: Row) -> list[str]:
        """What must be said beside its green marks."""
        ran = filter(None, (self._ran.get((row.setup, is_fixed)) for is_fixed in (False, True)))
        passed = (cell for each in ran for cell in each.cells if cell.status == "pass")
        return caveats.of_cells(passed, self.results)


def _subsets(names: list[str]) -> Iterator[frozenset[str]]:
    for size in range(len(names)):
        yield from map(frozenset, combinations(names, size))


def _seen(ran: Assessment | None, column: str) -> Mark:
    if ran is None:
        return Mark()
    answer = ran.answer(COLUMNS[column])
    if answer.works and ran.gpu_fault and column != "adapters":
        return Mark("wrong numbers", ran.gpu_fault)
    if answer.works:
        passed = (cell for cell in reversed(ran.cells) if cell.status == "pass")
        return Mark(WORKS, next(cell for cell in passed if cell.check in COLUMNS[column]))
    if answer.status == "wrong" and answer.cell:
        return Mark(_WRONG.get(answer.cell.check, "wrong numbers"), answer.cell)
    return Mark(RAISES if answer.fails else NOT_RUN, answer.cell)


def _kept(setup: SetUp, simpler: list[Row], is_fixed: bool, column: str) -> Mark | None:
    """The worst red mark of a simpler set-up. One that is run the same way comes first."""
    marks = ((row.setup, (row.fixed if is_fixed else row.marks).get(column)) for row in simpler)
    red = [(other, mark) for other, mark in marks if mark and mark.is_red]
    if not red:
        return None
    other, mark = min(red, key=lambda pair: (pair[0].way != setup.way, pair[1].rank))
    return replace(mark, seen_in=mark.seen_in or other)
