"""Understands a question as it is typed. report/question.js does the same for the page."""

import re
from dataclasses import dataclass, field

from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.words import Word
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Cell, Results, Roles

LONGEST = 1000  # characters
_LONGEST_SPELLING = 7  # in parts, as load_in_4bit has three
_DENIALS = ("no", "without")


@dataclass
class Question:
    recipes: list[str]
    """Those that fit, as `backend/recipe`, the most used first."""
    words: list[Word] = field(default_factory=list)
    aside: list[str] = field(default_factory=list)
    """What was typed and not understood."""

    def of_kind(self, kind: str) -> list[Word]:
        return [word for word in self.words if word.kind == kind]

    def values(self, kind: str) -> list[str]:
        return list(dict.fromkeys(word.value for word in self.of_kind(kind)))

    @property
    def purposes(self) -> list[str]:
        return [word.purpose for word in self.words if word.purpose]

    @property
    def order(self) -> str:
        return (self.values("order") or ids.ORDERS)[0]

    @property
    def untested(self) -> list[str]:
        """What forbids a verdict. An unknown word may be a format, unless another word is one."""
        libraries = ["", *(word.say for word in self.of_kind("library"))]
        named = [w.say for w in self.words if w.kind == "untested" or w.only_with not in libraries]
        return named or ([] if self.of_kind("format") else self.aside)

    def scenarios(self, roles: Roles) -> list[str]:
        """Those asked for. Where the words only point to transformers, the plain one as well."""
        asked = [name for name in self.values("scenario") if name != roles.cure]
        if any(word.framework for word in self.of_kind("scenario")):
            asked = list(dict.fromkeys([roles.framework, *asked]))
        asked = [name for name in asked if name not in (word.includes for word in self.words)]
        pointed = [roles.framework] * any(word.framework for word in self.words)
        return asked or [*pointed, roles.scenario]


def understand(text: str, runs: list[Results]) -> Question:
    found, aside = _words_in(text, words.spellings(runs))
    recipes = words.recipes_of(runs)
    for kind in ("library", "format"):
        patterns = [word.recipes for word in found if word.kind == kind]
        # "nf4 double quant" is one format, and "nf4 or int8" two.
        both = [name for name in recipes if all(re.search(p, name) for p in patterns)]
        recipes = both or [name for name in recipes if any(re.search(p, name) for p in patterns)]
    return Question(recipes, found, aside)


def _words_in(text: str, spellings: dict[str, Word]) -> tuple[list[Word], list[str]]:
    parts = [*re.findall(r"[^\W_]+", text), "$"]
    found, aside = [], []
    at = 0
    while at < len(parts) - 1:
        ends = range(min(at + _LONGEST_SPELLING, len(parts)), at, -1)
        end = next((e for e in ends if "".join(parts[at:e]).lower() in spellings), None)
        if end is None:
            if not re.fullmatch("[0-9]+", parts[at]):
                aside.append(parts[at])
            at += 1
            continue
        word = spellings["".join(parts[at:end]).lower()]
        denied = word.kind in ("scenario", "untested") and parts[at - 1].lower() in _DENIALS
        if word.kind != "filler" and not denied:
            found.append(word)
        at = end
    return list(dict.fromkeys(found)), list(dict.fromkeys(aside))


def about(cells: list[Cell], run: Results) -> Question:
    """The question that an id prefix asks: it names whatever all of its cells share."""
    chosen = {f"{cell.backend}/{cell.recipe}" for cell in cells}
    question = Question([name for name in words.recipes_of([run]) if name in chosen])
    for kind in ("fsdp", "order", "scenario"):
        values = {getattr(cell, kind) for cell in cells if cell.fsdp}
        if len(values) == 1:
            question.words += [Word(kind, name, value=name) for name in values.pop().split("+")]
    return question
