"""The source of an adapter that is not built in, which a script carries unchanged."""

import ast
import importlib.util
import inspect
import sys
from pathlib import Path

import qfsdp_matrix
from qfsdp_matrix import Adapter

from .imports import Import, imports_in


def files(adapter: Adapter) -> dict[str, str]:
    """By name: the adapter's file, and then those beside it that it imports."""
    module = sys.modules[type(adapter).__module__]
    paths, found = [Path(inspect.getfile(module))], {}
    for path in paths:
        found[path.name] = importlib.util.decode_source(path.read_bytes())
        if module.__package__:  # then its neighbours are installed with it
            break
        beside = (path.with_name(f"{each.module}.py") for each in _imports(found[path.name]))
        paths += [file for file in dict.fromkeys(beside) if file.is_file() and file not in paths]
    return found


def needs_this_package(sources: dict[str, str]) -> bool:
    """Whether they import more of it than the plug-in API, of which a script has a copy."""
    ours = (
        i for text in sources.values() for i in _imports(text) if i.package.startswith("qfsdp_")
    )
    api = ("", *qfsdp_matrix.__all__)
    homes = ("qfsdp_matrix", "qfsdp_matrix.adapter")
    return any(each.module not in homes or each.name not in api for each in ours)


def _imports(text: str) -> list[Import]:
    nodes = (node for node in ast.walk(ast.parse(text)) if not getattr(node, "level", 0))
    statements = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return [each for statement in statements for each in imports_in(statement, "")]
