"""Reads import statements, and writes them as ruff sorts them."""

import ast
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LINE_LENGTH = 100


class Import(NamedTuple):
    module: str
    name: str = ""
    """What a `from` import takes from the module."""
    alias: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def binds(self) -> str:
        return self.alias or self.name or self.package

    @property
    def group(self) -> str:
        if self.package in sys.stdlib_module_names:
            return "standard"
        return {"torch": "torch", "qfsdp_matrix": "ours"}.get(self.package, "library")


def imports_in(tree: ast.AST, package: str) -> Iterator[Import]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (Import(each.name, "", each.asname or "") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (Import(module, each.name, each.asname or "") for each in node.names)


def statements(imports: Iterable[Import], *groups: str, indent: int = 0) -> str:
    """Those of the given groups. `indent` is the depth at which they will stand."""
    whole, members = [], defaultdict(list)
    for each in sorted((each for each in imports if each.group in groups), key=_order):
        renamed = f" as {each.alias}" if each.alias else ""
        if each.name:
            members[each.module, renamed].append(each.name + renamed)
        else:
            whole.append(f"import {each.module}{renamed}\n")
    lines = []
    for (module, _), names in members.items():
        line = f"from {module} import {', '.join(names)}"
        if indent + len(line) > LINE_LENGTH:
            line = "\n".join([f"from {module} import (", *(f"    {name}," for name in names), ")"])
        lines.append(line + "\n")
    return "".join([*whole, *lines])


def _order(each: Import) -> tuple[object, ...]:
    """Within a module: constants, then classes, then functions."""
    name = each.name
    return each.module, not (name.isupper() and name[1:]), not name[:1].isupper(), name.lower()
