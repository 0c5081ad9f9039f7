"""The script's definitions while they are being tidied, and who refers to what in them."""

import ast
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from . import sources
from .folding import Folder, Known

# Calls that change nothing, and so may be moved or dropped.
_HARMLESS = ("derive_seed", "blocks", "len", "list", "max", "min", "float", "Path")


def plain_name(node: Any) -> str:
    """Of a key, or of a Name. Empty for any other node."""
    return (node if isinstance(node, str) else getattr(node, "id", "")).partition("@")[0]


def has_no_effect(node: ast.expr) -> bool:
    calls = (n for n in sources.walk(node) if isinstance(n, ast.Call | ast.NamedExpr))
    return all(plain_name(getattr(call, "func", None)) in _HARMLESS for call in calls)


def rewrite(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Replace each node for which `change` returns something, from the leaves up."""

    def changed(node: Any) -> Any:
        made = change(node) if isinstance(node, ast.AST) else None
        return node if made is None else made

    for node in reversed(sources.walk(tree)):
        for field in node._fields:
            value = getattr(node, field, None)
            if type(value) is list:
                value[:] = map(changed, value)
            elif isinstance(value, ast.expr):
                setattr(node, field, changed(value))
    return changed(tree)


def substituted(node: Any, values: dict[str, ast.expr]) -> Any:
    def change(part: Any) -> Any:
        if isinstance(part, ast.Name) and part.id in values and isinstance(part.ctx, ast.Load):
            return copy.deepcopy(values[part.id])
        return None

    return rewrite(node, change)


def width(node: Any) -> int:
    """About how many characters it will take."""

    def plain(part: Any) -> Any:
        if isinstance(part, Known):
            return ast.Name(part.label or repr(part.value), ast.Load())
        return ast.Name(plain_name(part), part.ctx) if isinstance(part, ast.Name) else None

    return len(ast.unparse(rewrite(copy.deepcopy(node), plain)))


def blocks(node: ast.AST) -> Iterator[list[Any]]:
    """Its lists of statements, the innermost first, and none of an inner function."""
    for field in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, field, None), list):
            for statement in block:
                if not isinstance(statement, ast.FunctionDef):
                    yield from blocks(statement)
            yield block


def passed(call: ast.Call, index: int, name: str) -> ast.expr | None:
    if index < len(call.args):
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def spreads(call: ast.Call) -> bool:
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    return starred or any(not keyword.arg for keyword in call.keywords)


class Trees:
    """Whoever changes a definition must call `touch`, which folds it and looks at it anew."""

    def __init__(self, definitions: dict[str, Any], roots: list[str]) -> None:
        self.definitions, self._roots = definitions, roots
        self._nodes: dict[str, dict[type, list[Any]]] = {}
        self._loads: dict[str, Counter[str]] = {}
        self.touch(*definitions)

    def touch(self, *keys: str) -> None:
        for key in dict.fromkeys(keys):
            nodes = self._nodes[key] = defaultdict(list)
            for node in sources.walk(Folder().visit(self.definitions[key])):
                nodes[type(node)].append(node)
            self._loads[key] = Counter([n.id for n in nodes[ast.Name] if type(n.ctx) is ast.Load])
        reached, todo = set(), list(self._roots)
        while todo:
            if (key := todo.pop()) in self.definitions and key not in reached:
                reached.add(key)
                todo += self._loads[key]
        for key in self.definitions.keys() - reached:
            del self.definitions[key], self._nodes[key], self._loads[key]

    def each(self, kind: type) -> Iterator[tuple[str, Any]]:
        """The definitions of one kind, less any that go while they are being gone through."""
        for key, node in list(self.definitions.items()):
            if isinstance(node, kind) and key in self.definitions:
                yield key, node

    def nodes(self, kind: type, key: str | None = None) -> list[Any]:
        return [n for each in ([key] if key else self._nodes) for n in self._nodes[each][kind]]

    def attributes(self, name: str, context: type = ast.Load) -> list[ast.Attribute]:
        return [n for n in self.nodes(ast.Attribute) if n.attr == name and type(n.ctx) is context]

    def users(self, key: str) -> list[str]:
        return [user for user, loads in self._loads.items() if key in loads]

    def calls(self, key: str) -> list[ast.Call]:
        """Every call of a function or a class, or none if it is also used in another way."""
        near = [call for user in self.users(key) for call in self._nodes[user][ast.Call]]
        calls = [call for call in near if getattr(call.func, "id", None) == key]
        tests = sum(
            sources.loads(c.args[1])[key] for c in near if plain_name(c.func) == "isinstance"
        )
        uses = sum(loads[key] for loads in self._loads.values())
        return calls if uses == len(calls) + tests and not any(map(spreads, calls)) else []
