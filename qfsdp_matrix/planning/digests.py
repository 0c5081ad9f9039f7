"""Digests of a user's files and of the user's modules that they import, to notice an edit."""

import ast
import hashlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def of(files: Iterable[Path], modules: Iterable[str] = ()) -> dict[str, str]:
    """By names that hold no folder. Installed packages are left out: their versions are known."""
    found = {file: file.name for file in files}
    with_folders = [*sys.path, *(str(file.parent) for file in found)]
    names = {name for file in found for name in _imported(file)} | set(modules)
    seen: set[str] = set()
    while names:
        seen.add(top := names.pop().partition(".")[0])
        for file, name in _sources(top, with_folders):
            found.setdefault(file, name)
            names |= {name for name in _imported(file) if name.partition(".")[0] not in seen}
    return {name: hashlib.sha256(f.read_bytes()).hexdigest()[:16] for f, name in found.items()}


def _imported(file: Path) -> set[str]:
    """Also inside functions, which is where adapters import their libraries."""
    names: set[str] = set()
    with suppress(SyntaxError, ValueError):  # the rank that imports it will say so
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return names


def _sources(top: str, folders: list[str]) -> Iterator[tuple[Path, str]]:
    if top in sys.stdlib_module_names or top.startswith(("qfsdp_", "__")):
        return
    spec = PathFinder.find_spec(top, folders) or importlib.util.find_spec(top)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for place in map(Path, places):
        if not _is_installed(place):
            for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
                if file.suffix == ".py":
                    yield file, str(file.relative_to(place.parent))


def _is_installed(place: Path) -> bool:
    """In site-packages, or by pip in another folder, such as one on a cluster's PYTHONPATH."""
    roots = [sysconfig.get_path("purelib"), *site.getsitepackages(), site.getusersitepackages()]
    if any(place.is_relative_to(root) for root in roots):
        return True
    entry = re.compile(rf"^{re.escape(place.name)}[/,]", re.MULTILINE)
    records = place.parent.glob("*.dist-info/RECORD")
    return any(entry.search(record.read_text(encoding="utf-8")) for record in records)
