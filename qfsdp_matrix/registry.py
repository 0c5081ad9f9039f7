"""Finds adapters and the suite: through entry points, or in a user's file."""

import hashlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from qfsdp_matrix.adapter import Adapter, Recipe
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.suite import Suite

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]*")


@dataclass(frozen=True)
class Backend:
    """An adapter's declarations, and the way for another process to load it."""

    name: str
    source: str
    recipes: dict[str, Recipe]
    packages: tuple[str, ...] = ()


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


def file_of(source: str) -> Path | None:
    """The file in `FILE.py:NAME`, or None for `module:NAME`."""
    file = source.rpartition(":")[0]
    return Path(file).expanduser().resolve() if file.endswith(".py") else None


def absolute(source: str) -> str:
    file = file_of(source)
    return f"{file}:{source.rpartition(':')[2]}" if file else source


def public_name(source: str) -> str:
    """`FILE.py:NAME` without the folders, which may hold a user's name."""
    file = file_of(source)
    return f"{file.name}:{source.rpartition(':')[2]}" if file else source


def load_object(source: str) -> Any:
    """The object that `FILE.py:NAME` or `module:NAME` names."""
    path, name = file_of(source), source.rpartition(":")[2]
    if ":" not in source:
        raise UsageError(f"{source!r} is not of the form FILE.py:NAME")
    if path is None:
        return pkgutil.resolve_name(source)
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    # Not the file's own name: an adapter for `mine` is often saved as mine.py.
    module_name = "qfsdp_file_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    names = vars(sys.modules[module_name])
    if name not in names:
        raise unknown(f"name in {path.name}", name, (n for n in names if not n.startswith("_")))
    return names[name]


def _describe(source: str) -> Backend:
    cls = load_object(source)
    if not (inspect.isclass(cls) and issubclass(cls, Adapter)):
        raise UsageError(f"{source} is not a subclass of qfsdp_matrix.Adapter")
    adapter = cls()
    recipes = getattr(adapter, "recipes", None)
    if not (isinstance(recipes, tuple | list) and {type(r) for r in recipes} == {Recipe}):
        raise UsageError(f'{source} needs `recipes`, a tuple such as (Recipe("int8"),)')
    if isinstance(adapter.packages, str) or isinstance(adapter.modules, str):
        raise UsageError(f"{source}: `packages` and `modules` are tuples; is a comma missing?")
    for name in (getattr(adapter, "name", None), *(recipe.name for recipe in recipes)):
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(f"{source}: the name {name!r} must be letters, digits and _ . + -")
    by_name = {recipe.name: recipe for recipe in recipes}
    if len(by_name) < len(recipes):
        raise UsageError(f"{source} has two recipes of one name")
    return Backend(adapter.name, source, by_name, adapter.packages)


def installed() -> dict[str, Backend]:
    backends = {}
    for entry in sorted(entry_points(group="qfsdp_matrix.adapters"), key=lambda e: e.name):
        try:
            backend = _describe(entry.value)
        except Exception:
            # Its recipes cannot be read. Its ranks meet the same failure and report it.
            backend = Backend(entry.name, entry.value, {"unknown": Recipe("unknown")})
        backends[backend.name] = backend
    return backends


def given(sources: Iterable[str], taken: dict[str, Backend]) -> dict[str, Backend]:
    """The adapters named with --adapter."""
    backends: dict[str, Backend] = {}
    for source in dict.fromkeys(map(absolute, sources)):
        try:
            backend = _describe(source)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load {source}: {type(error).__name__}: {error}") from None
        if (taken | backends).get(backend.name, backend).source != source:
            raise UsageError(f"{source}: another adapter is named {backend.name!r}; rename yours")
        backends[backend.name] = backend
    return backends
