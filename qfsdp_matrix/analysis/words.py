"""words.toml: what people call the things that we run, and what we call them in an answer."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qfsdp_matrix.results.cells import Results
from qfsdp_matrix.results.ids import Case


@dataclass(frozen=True)
class Word:
    kind: str
    say: str
    spelt: str = ""
    """Its other spellings, with commas between."""
    recipes: str = ""
    """A regular expression for the `backend/recipe` that it can mean."""
    value: str = ""
    """The generation, order, scenario or check, as an id has it."""
    purpose: str = ""
    framework: bool = False
    """Most who write it go through transformers."""
    includes: str = ""
    """A scenario that this one goes through, and so answers for."""
    only_with: str = ""
    """Without this library, it means something that we do not test."""
    remark: str = ""


_FILE = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
_SETTINGS: dict[str, str] = _FILE.pop("recipes")
_FILLERS = Word("filler", "", _FILE.pop("fillers"))
_WORDS = [Word(kind, say, **rest) for kind, own in _FILE.items() for say, rest in own.items()]


def plain(text: str) -> str:
    return re.sub(r"[^\w$]|_", "", text.lower())


def recipes_of(runs: Iterable[Results]) -> list[str]:
    """Each `backend/recipe`, the most used first."""
    ran = dict.fromkeys(f"{cell.backend}/{cell.recipe}" for run in runs for cell in run.cells)
    return list({name: None for name in _SETTINGS if name in ran} | ran)


def spellings(runs: list[Results]) -> dict[str, Word]:
    """The table's words and then the names in these runs, by each `plain` spelling."""
    known = [*_WORDS, _FILLERS]
    for name in recipes_of(runs):
        backend, _, recipe = name.partition("/")
        known.append(Word("library", backend, recipes=f"^{re.escape(backend)}/"))
        known.append(Word("format", recipe.replace("_", " "), recipes=f"/{re.escape(recipe)}$"))
        if " " not in (written := setting(name)):  # a class or a function
            known.append(Word("format", written, recipes=f"^{re.escape(name)}$"))
    ran = {(cell.scenario or "", cell.check) for run in runs for cell in run.cells}
    for scenario, check in sorted(ran):
        known += [Word("scenario", name, value=name) for name in scenario.split("+") if name]
        known.append(Word("check", check, value=check))
    found: dict[str, Word] = {}
    for word in known:
        own = [word.say, "" if word.kind == "order" else word.value]
        for spelling in filter(None, map(plain, [*own, *word.spelt.split(",")])):
            found.setdefault(spelling, word)
    return found


def setting(recipe: str) -> str:
    """What a user writes to get this `backend/recipe`."""
    return _SETTINGS.get(recipe, recipe.partition("/")[2].replace("_", " "))


def for_recipe(case: Case) -> str:
    return f"{case.backend} {setting(f'{case.backend}/{case.recipe}')}"


@cache
def for_scenario(scenario: str) -> str:
    said = {word.value: word.say for word in reversed(_WORDS) if word.kind == "scenario"}
    return listed([said.get(name, name.replace("_", " ")) for name in scenario.split("+")])


def listed(names: list[str], joint: str = "and") -> str:
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if names[1:] else "".join(names)


def some(names: Iterable[str | None]) -> str:
    """The distinct ones or, if there are many, the first three."""
    own = list(dict.fromkeys(filter(None, names)))
    return f"{', '.join(own[:3])} and {len(own) - 3} more" if own[4:] else ", ".join(own)
