"""Finds adapters and the suite: through entry points, or in a user's file."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points

from qfsdp_matrix import locators
from qfsdp_matrix.adapter import Adapter, Recipe
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.suite import Suite

ADAPTER_GROUP = "qfsdp_matrix.adapters"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]*")


@dataclass(frozen=True)
class Backend:
    """An adapter's declarations, and the way for another process to load it."""

    name: str
    locator: str
    recipes: dict[str, Recipe]
    packages: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    on_request: bool = False


@cache
def suite() -> Suite:
    for entry in entry_points(group="qfsdp_matrix.suite"):
        loaded: Suite = entry.load()
        return loaded
    raise UsageError("qfsdp-matrix is not installed: run `pip install .` in its checkout")


def recipe_named(recipes: Iterable[Recipe], name: str) -> Recipe:
    """`float@bfloat16` is the recipe `float` on a bfloat16 model: a control, never a cell."""
    name, _, dtype = name.partition("@")
    recipe = next(recipe for recipe in recipes if recipe.name == name)
    return replace(recipe, dtype=dtype) if dtype else recipe  # type: ignore[arg-type]


def _describe(locator: str) -> Backend:
    cls = locators.load(locator)
    if not (inspect.isclass(cls) and issubclass(cls, Adapter)):
        raise UsageError(f"{locator} is not a subclass of qfsdp_matrix.Adapter")
    adapter = cls()
    recipes = getattr(adapter, "recipes", None)
    if not (isinstance(recipes, tuple | list) and {type(r) for r in recipes} == {Recipe}):
        raise UsageError(f'{locator} needs `recipes`, a tuple such as (Recipe("int8"),)')
    if isinstance(adapter.packages, str) or isinstance(adapter.modules, str):
        raise UsageError(f"{locator}: `packages` and `modules` are tuples; is a comma missing?")
    for name in (getattr(adapter, "name", None), *(recipe.name for recipe in recipes)):
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(f"{locator}: the name {name!r} must be letters, digits and _ . + -")
    by_name = {recipe.name: recipe for recipe in recipes}
    if len(by_name) < len(recipes):
        raise UsageError(f"{locator} has two recipes of one name")
    return Backend(
        adapter.name, locator, by_name, adapter.packages, adapter.modules, adapter.on_request
    )


def control_locator() -> str:
    """Of the adapter that quantizes nothing. No other adapter is imported to find it."""
    return entry_points(group=ADAPTER_GROUP)[suite().roles.control].value


def installed() -> dict[str, Backend]:
    backends = {}
    for entry in sorted(entry_points(group=ADAPTER_GROUP), key=lambda e: e.name):
        try:
            backend = _describe(entry.value)
        except Exception:
            # Its recipes cannot be read. Its ranks meet the same failure and report it.
            backend = Backend(entry.name, entry.value, {"unknown": Recipe("unknown")})
        backends[backend.name] = backend
    return backends


def given(named: Iterable[str], taken: dict[str, Backend]) -> dict[str, Backend]:
    """The adapters named with --adapter. Each may replace an installed one, but not the control."""
    control = suite().roles.control
    backends: dict[str, Backend] = {}
    for locator in dict.fromkeys(map(locators.absolute, named)):
        try:
            backend = _describe(locator)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load {locator}: {type(error).__name__}: {error}") from None
        if ({control: taken[control]} | backends).get(backend.name, backend).locator != locator:
            raise UsageError(f"{locator}: another adapter is named {backend.name!r}; rename yours")
        backends[backend.name] = backend
    return backends
