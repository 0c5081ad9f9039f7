"""Finds the top-level definitions that a piece of code uses, to copy them beside it.

It reads source files, and neither imports nor changes them. The copies share one namespace, so two
of them may not give one name different meanings.
"""

import ast
import importlib.util
import symtable
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

from .imports import Import, imports_in


class Module:
    """A module's imports and its top-level definitions."""

    def __init__(self, name: str, text: str, package: str = "") -> None:
        self.name, self.text, self.tree = name, text, ast.parse(text)
        self.is_package = name == package
        self.imports: dict[str, list[Import]] = defaultdict(list)
        self.definitions: dict[str, str] = {}
        """By name, in the file's order, each with the comments above it."""
        lines, start = text.split("\n"), 0
        for node in self.tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom | ast.If):  # as `if TYPE_CHECKING`
                for each in imports_in(node, package):
                    self.imports[each.binds].append(each)
            for defined in _defined_by(node):
                self.definitions[defined] = "\n".join(lines[start : node.end_lineno]).strip()
            start = node.end_lineno or start

    def entry(self, key: str) -> ast.expr:
        """The value that a dict in this module has for a key."""
        for table in (node for node in ast.walk(self.tree) if isinstance(node, ast.Dict)):
            for written, value in zip(table.keys, table.values, strict=True):
                if isinstance(written, ast.Constant) and written.value == key:
                    return value
        raise KeyError(key)

    def text_of(self, node: ast.expr) -> str:
        return ast.get_source_segment(self.text, node) or ""


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]


@cache
def read_module(module: str) -> Module:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Module(module, Path(spec.origin).read_text(encoding="utf-8"), spec.parent or "")


@cache
def global_names(code: str) -> list[str]:
    """The names that the code reads from its module, and not from a function's own scope."""

    def read_in(scope: symtable.SymbolTable) -> Iterator[str]:
        yield from (
            s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced()
        )
        for child in scope.get_children():
            yield from read_in(child)

    return sorted(set(read_in(symtable.symtable(code, "copied", "exec"))))


@cache
def _attributes(code: str, name: str) -> list[str]:
    """Those that the code reads of a name."""
    nodes = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute))
    return [node.attr for node in nodes if getattr(node.value, "id", None) == name]


@dataclass
class Copies:
    packages: tuple[str, ...] = ()
    """What is imported from these is copied. Anything else stays an import."""
    imports: set[Import] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    """Names such as `building`, through which one copied module reaches another."""
    _meanings: dict[str, str] = field(default_factory=dict)
    _copied: dict[Module, set[str]] = field(default_factory=lambda: defaultdict(set))
    _uses: dict[Module, list[Module]] = field(default_factory=lambda: defaultdict(list))

    def add_for(self, code: str, sources: Sequence[Module]) -> None:
        """Take all that the code needs. Each name comes from the first source that has it."""
        own = Module("the template", code)
        for name in own.definitions:
            self._claim(name, own.name)
        for name in global_names(code):
            having = (s for s in sources if name in s.definitions or name in s.imports)
            if name not in own.definitions and name not in own.imports:
                self._take(next(having, own), name, code)

    def by_module(self) -> dict[str, list[str]]:
        """The definitions, each module after those that it uses."""
        order = TopologicalSorter({s: self._uses[s] for s in self._copied}).static_order()
        return {
            s.name: [*dict.fromkeys(t for name, t in s.definitions.items() if name in names)]
            for s in order
            if (names := self._copied.get(s))
        }

    def _take(self, source: Module, name: str, reader: str) -> None:
        """`reader` is the code that reads the name."""
        if name in source.imports:
            for imported in source.imports[name]:
                self._follow(source, imported, reader)
        elif name not in source.definitions:
            self._claim(name, "Python's built-ins")
        elif name not in self._copied[source]:
            self._claim(name, source.name)
            self._copied[source].add(name)
            for needed in global_names(source.definitions[name]):
                self._take(source, needed, source.definitions[name])

    def _follow(self, source: Module, imported: Import, reader: str) -> None:
        if not (imported.name and imported.module.startswith(self.packages)):
            self._claim(imported.binds, f"the package {imported.package}")
            self.imports.add(imported)
            return
        home, names = read_module(imported.module), [imported.name]
        if home.is_package and importlib.util.find_spec(f"{home.name}.{imported.name}"):
            home = read_module(f"{home.name}.{imported.name}")
            self._claim(imported.binds, "a copied module")
            self.modules.add(imported.binds)
            names = _attributes(reader, imported.binds)
        elif imported.alias:
            raise ValueError(f"a script cannot rename {imported.name}, as {source.name} does")
        self._uses[source].append(home)
        for name in names:
            self._take(home, name, reader)

    def _claim(self, name: str, meaning: str) -> None:
        if (earlier := self._meanings.setdefault(name, meaning)) != meaning:
            raise ValueError(
                f"a script needs `{name}` from {earlier} and from {meaning}: rename one"
            )
