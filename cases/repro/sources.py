"""Finds the syntax of live functions, classes and modules."""

import ast
import inspect
from collections import Counter
from collections.abc import Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any

Function = ast.FunctionDef | ast.Lambda
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@cache
def tree(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


@cache
def definition(module: ModuleType, code: CodeType) -> Function:
    def first_line(node: Function) -> int:
        return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))

    def holds_the_code(node: Function) -> bool:
        """Several lambdas may share a line."""
        if isinstance(node, ast.FunctionDef):
            return node.name == code.co_name
        body = node.body
        span = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset)
        return code.co_name == "<lambda>" and span in code.co_positions()

    nodes = [node for node in ast.walk(tree(module)) if isinstance(node, Function)]
    here = [node for node in nodes if first_line(node) == code.co_firstlineno]
    return here[0] if len(here) == 1 else next(filter(holds_the_code, here))


@cache
def binding(module: ModuleType, name: str) -> ast.stmt | None:
    """The statement that gives a module one of its names."""
    return next((node for node in tree(module).body if name in stores([node])), None)


def bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def parameters(node: Function) -> list[str]:
    args = node.args
    every = (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg)
    return [arg.arg for arg in every if arg]


def stores(nodes: list[Any]) -> Counter[str]:
    """How often each name of this scope is bound. What nested scopes bind is their own."""
    return Counter(name for node in nodes for name in _stored(node))


def _stored(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield bound_by(node)
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, COMPREHENSIONS):
        yield from (n.target.id for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
    elif not isinstance(node, ast.Lambda):
        if isinstance(node, ast.ExceptHandler) and node.name:
            yield node.name
        for child in ast.iter_child_nodes(node):
            yield from _stored(child)


def body_of(node: Function) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.FunctionDef) else [ast.Return(node.body)]


def walk(node: Any) -> list[Any]:
    """As `ast.walk`, of a node or a list of them, and several times as fast."""
    found = list(node) if isinstance(node, list) else [node]
    for each in found:
        for field in each._fields:
            value = getattr(each, field, None)
            if type(value) is list:
                found += [item for item in value if isinstance(item, ast.AST)]
            elif isinstance(value, ast.AST) and field != "ctx":
                found.append(value)
    return found


def loads(node: Any) -> Counter[str]:
    """How often each name is read, in nested scopes too."""
    return Counter([n.id for n in walk(node) if type(n) is ast.Name and type(n.ctx) is ast.Load])
