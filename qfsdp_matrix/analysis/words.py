"""words.toml: what people call the things that we run, and what we call them in an answer."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from qfsdp_matrix.results.cells import Results


@dataclass(frozen=True)
class Word:
    kind: str
    say: str
    spelt: str = ""
    """Its other spellings, with commas between."""
    in_a_name: str = ""
    """A regular expression for how the name of a checkpoint in this format ends."""
    recipes: str = ""
    """A regular expression for the `backend/recipe` that it can mean."""
    values: tuple[str, ...] = ()
    """The FSDP version, way, option, check or status that it can mean, as an id has it."""
    columns: tuple[str, ...] = ()
    """Those of the table that it asks about."""
    weights: str = ""
    """`frozen` or `trainable`, if it fits only such recipes."""
    untried: bool = False
    """The rows do not cover all that it means, so the answer is never a plain yes."""
    remark: str = ""


def _word(kind: str, say: str, keys: dict[str, Any]) -> Word:
    lists: dict[str, Any] = {n: tuple(keys.get(n, "").split()) for n in ("values", "columns")}
    return Word(kind, say, **keys | lists)


_FILE = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
_SETTINGS: dict[str, str] = _FILE.pop("recipes")
_FILLERS = Word("filler", "", _FILE.pop("fillers"))
_UNTESTED = [Word("untested", name.strip()) for name in _FILE.pop("untested").split(",")]
_WORDS = _UNTESTED + [_word(kind, *entry) for kind, own in _FILE.items() for entry in own.items()]


def plain(text: str) -> str:
    return re.sub(r"[^\w$]|_", "", text.lower())


def most_used_first(recipes: Iterable[str]) -> list[str]:
    own = dict.fromkeys(recipes)
    return list({name: None for name in _SETTINGS if name in own} | own)


def spellings(runs: Iterable[Results]) -> dict[str, Word]:
    """The file's words and then the names in these runs, by each `plain` spelling."""
    known = [*_WORDS, _FILLERS]
    cells = [cell for run in runs for cell in run.cells]
    for name in most_used_first(cell.recipe_id for cell in cells):
        backend, _, recipe = name.partition("/")
        known.append(Word("library", backend, recipes=f"^{re.escape(backend)}/"))
        known.append(Word("format", recipe.replace("_", " "), recipes=f"/{re.escape(recipe)}$"))
        if " " not in (written := setting(name)):  # a class or a function
            known.append(Word("format", written, recipes=f"^{re.escape(name)}$"))
    for scenario in sorted({cell.scenario for cell in cells if cell.scenario}):
        known += [replace(_by_value(name), spelt=name) for name in scenario.split("+")]
    known += [Word("check", name, values=(name,)) for name in sorted({c.check for c in cells})]
    found: dict[str, Word] = {}
    for word in known:
        for spelling in filter(None, map(plain, [word.say, *word.spelt.split(",")])):
            found.setdefault(spelling, word)
    return found


def of_a_checkpoint(name: str) -> Word | None:
    """The format that a name such as Qwen3-8B-FP8 says that a checkpoint is in."""
    fits = (w for w in _WORDS if w.in_a_name and re.search(w.in_a_name, name, re.IGNORECASE))
    return next(fits, None) if name.count("-") > 1 else None


def setting(recipe: str) -> str:
    """What a user writes to get this `backend/recipe`."""
    return _SETTINGS.get(recipe, recipe.partition("/")[2].replace("_", " "))


def for_recipe(recipe: str) -> str:
    return f"{recipe.partition('/')[0]} {setting(recipe)}"


@cache
def _by_value(name: str) -> Word:
    fits = (w for w in _WORDS if w.kind in ("way", "option") and w.values == (name,))
    return next(fits, Word("option", name.replace("_", " "), values=(name,)))


def for_scenario(scenario: str) -> str:
    """Also for a way of running, and for an option."""
    names = {"base": "plain torch", "shardable": "fix"}
    return listed([names.get(name) or _by_value(name).say for name in scenario.split("+")])


def listed(names: list[str], joint: str = "and") -> str:
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if names[1:] else "".join(names)


def some(names: Iterable[str | None]) -> str:
    """The distinct ones or, if there are many, the first three."""
    own = list(dict.fromkeys(filter(None, names)))
    return f"{', '.join(own[:3])} and {len(own) - 3} more" if own[4:] else ", ".join(own)
