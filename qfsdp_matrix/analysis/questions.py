"""From a question to the rows that fit it. Words only filter: what is not said is not assumed."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.table import (
    COLUMNS,
    MARKS,
    NOT_RUN,
    PLAIN,
    WORKING,
    Row,
    SetUp,
    Table,
    worst,
)
from qfsdp_matrix.analysis.words import Word
from qfsdp_matrix.results import ids

LONGEST = 1000  # characters
LONGEST_SPELLING = 7  # in parts, as load_in_4bit has three
KINDS = list(dict.fromkeys(MARKS.values()))
SHOWN_WAYS = ("accelerate", "trainer", PLAIN, "diffusers")
VERDICTS = {
    "works": "Yes.",
    "depends": "It depends.",
    "fails": "Not as it is.",
    "not_tested": "Not tested.",
}


@dataclass
class Question:
    words: list[Word] = field(default_factory=list)
    not_understood: list[str] = field(default_factory=list)

    def of_kind(self, *kinds: str) -> list[Word]:
        return [word for word in self.words if word.kind in kinds]

    def values(self, kind: str) -> list[str]:
        return list(dict.fromkeys(value for word in self.of_kind(kind) for value in word.values))

    @property
    def columns(self) -> list[str]:
        """Those of the uses that it asks about. Every use needs the model to shard."""
        asked = {column for word in self.words for column in word.columns}
        return [column for column in COLUMNS if not asked or column in {"shards", *asked}]

    def recipes(self, names: Iterable[str]) -> list[str]:
        found = list(names)
        for kind in ("library", "format"):
            fits = [{n for n in found if re.search(w.recipes, n)} for w in self.of_kind(kind)]
            found = _meeting(found, fits)
        return found


def _meeting(names: list[str], fits: list[set[str]]) -> list[str]:
    """Those that fit all, as for "nf4 double quant", or else any, as for "nf4 or int8"."""
    every = [name for name in names if all(name in own for own in fits)]
    return every or [name for name in names if any(name in own for own in fits)]


def understand(text: str, spellings: dict[str, Word]) -> Question:
    found, unknown, parts = [], [], []
    for piece in text.split():
        if named := words.of_a_checkpoint(piece):
            found.append(named)
        else:
            parts += re.findall(r"[^\W_]+", piece)
    lower = [part.lower() for part in [*parts, "$", ""]]
    at = 0
    while at < len(parts):
        ends = range(min(at + LONGEST_SPELLING, len(parts) + 1), at, -1)
        end = next((end for end in ends if "".join(lower[at:end]) in spellings), None)
        if end is None:
            if not re.fullmatch("[0-9]+", parts[at]):
                unknown.append(parts[at])
            at += 1
            continue
        word = spellings["".join(lower[at:end])]
        is_denied = lower[at - 1] in ("no", "without") or lower[end] == "false"
        if word.kind != "filler" and not is_denied:
            found.append(word)
        at = end
    return Question(list(dict.fromkeys(found)), list(dict.fromkeys(unknown)))


@dataclass(frozen=True)
class Reply:
    question: Question
    rows: list[Row]
    """By format, the worst first and then the most used."""
    untested: list[str] = field(default_factory=list)
    """What the question names that no row is of. With any, there are no rows."""

    def kind(self, row: Row) -> str:
        return MARKS[worst(row.marks, self.question.columns).word]

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(map(self.kind, self.rows))
        return {kind: counts[kind] for kind in KINDS if counts[kind]}

    @property
    def red_in_another_use(self) -> list[Row]:
        return [row for row in self.rows if self.kind(row) == WORKING and worst(row.marks).is_red]

    def with_fix(self, word: str) -> list[Row]:
        """Of the rows that `fix` could help, those that then have this mark."""
        fixable = (row for row in self.rows if row.fixed and not worst(row.marks).works)
        return [row for row in fixable if worst(row.fixed, self.question.columns).word == word]

    @property
    def verdict(self) -> str:
        kinds = self.counts.keys()
        if kinds <= {NOT_RUN}:
            uses = [column for column in self.question.columns if column != "shards"]
            is_partly_run = any(worst(row.marks, [use]).works for row in self.rows for use in uses)
            return "depends" if is_partly_run else "not_tested"
        if WORKING not in kinds:
            return "fails"
        doubts = self.question.not_understood or any(word.untried for word in self.question.words)
        return "depends" if doubts or len(kinds) > 1 or self.red_in_another_use else "works"


def reply(question: Question, table: Table) -> Reply:
    named = question.of_kind("library", "format")
    ran = words.most_used_first(recipe for recipe, _ in table.setups)
    if not any(word.say == table.roles.control for word in named):
        ran = [name for name in ran if not name.startswith(f"{table.roles.control}/")]
    weights = {word.weights for word in question.words if word.weights}
    claims = table.results.run.recipes
    recipes = [
        name
        for name in question.recipes(ran)
        if not weights or ("trainable" if claims[name].trainable else "frozen") in weights
    ]
    every_way = {setup.way for own in table.setups.values() for setup in own}
    untested = [word.say for word in question.of_kind("untested")]
    untested += [w.say for w in named if not any(re.search(w.recipes, name) for name in recipes)]
    untested += [w.say for w in question.of_kind("way") if every_way.isdisjoint(w.values)]
    if not named:  # then any unknown word may be a format
        untested = untested or question.not_understood
    if untested or not question.words:
        return Reply(question, [], untested)
    ways = _meeting(question.values("way"), [{*word.values} for word in question.of_kind("way")])
    options = frozenset(question.values("option"))
    rows = [
        table.row(SetUp(recipe, fsdp, way, options))
        for recipe in recipes
        for fsdp in sorted(question.values("fsdp") or ids.GENERATIONS, reverse=True)
        for way in SHOWN_WAYS
        if way in (ways or {setup.way for setup in table.beside(SetUp(recipe, fsdp))})
    ]
    return in_order(question, rows)


def in_order(question: Question, rows: list[Row]) -> Reply:
    unsorted = Reply(question, rows)
    rows = sorted(rows, key=lambda row: KINDS.index(unsorted.kind(row)))
    places: dict[str, int] = {}
    for row in rows:
        places.setdefault(row.setup.recipe, len(places))
    return Reply(question, sorted(rows, key=lambda row: places[row.setup.recipe]))
