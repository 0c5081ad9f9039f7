"""Works out what is known before the script runs, and drops the branches that it rules out."""

import ast
import copy
import enum
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import sources

_PURE: dict[str, Any] = {
    "bool": bool,
    "dict": dict,
    "float": float,
    "int": int,
    "len": len,
    "max": max,
}
_PURE_METHODS = ("get", "items", "removeprefix", "removesuffix", "startswith")
_ENDS = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_SCALARS = (int, float, str, type(None), type(...), torch.dtype, enum.Enum)


class Known(ast.expr):
    """A value in place of an expression. `label` is the constant's name, if it is worth keeping."""

    def __init__(self, value: Any = None, label: str = "") -> None:
        self.value, self.label = value, label

    def __deepcopy__(self, memo: Any) -> "Known":
        return self


def is_literal(value: Any) -> bool:
    return all(map(is_literal, value)) if isinstance(value, tuple) else isinstance(value, _SCALARS)


def _all_known(nodes: list[Any]) -> bool:
    return all(isinstance(node, Known) for node in nodes)


def _evaluated(node: ast.expr) -> Known:
    """An operator, whose operands are all known."""
    values: dict[str, Any] = {}

    class Naming(ast.NodeTransformer):
        def visit_Known(self, known: Known) -> ast.expr:
            values[name := f"_{len(values)}"] = known.value
            return ast.Name(name, ast.Load())

    expression = ast.fix_missing_locations(ast.Expression(Naming().visit(node)))
    return Known(eval(compile(expression, "<folding>", "eval"), values))


class Folder(ast.NodeTransformer):
    """`known` holds the local names that have one value. `bound` counts each local's bindings."""

    def __init__(self) -> None:
        self.known: dict[str, ast.expr] = {}
        self.bound: Counter[str] = Counter()

    def keeps(self, value: Any) -> bool:
        """Whether a value may stand in for the name that it is assigned to."""
        return is_literal(value)

    @contextmanager
    def scope(
        self, names: Counter[str], given: dict[str, ast.expr] | None = None
    ) -> Iterator[None]:
        outer = self.known, self.bound
        self.known = {k: v for k, v in self.known.items() if k not in names} | (given or {})
        self.bound = Counter({**self.bound, **names})
        yield
        self.known, self.bound = outer

    def function(self, node: Any, given: dict[str, ast.expr] | None = None) -> Any:
        """`given` has values for names that are no longer its parameters."""
        node.args.defaults = [self.visit(default) for default in node.args.defaults]
        names = sources.stores(sources.body_of(node)) + Counter(sources.parameters(node))
        names += Counter(list(given or {}))
        if isinstance(node, ast.Lambda):
            with self.scope(names, given):
                node.body = self.visit(node.body)
            return node
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        with self.scope(names, given):
            node.body = self.block(node.body)
        last = node.body[-1] if node.body else None
        if isinstance(last, ast.Return) and last.value is None:
            node.body.pop()
        node.body = node.body or [ast.Pass()]
        return node

    visit_FunctionDef = visit_Lambda = function

    def _comprehension(self, node: Any) -> Any:
        first = node.generators[0]
        source, first.iter = self.visit(first.iter), Known(())
        with self.scope(sources.stores([g.target for g in node.generators] * 2)):
            self.generic_visit(node)
        first.iter = source
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension

    # Expressions

    def visit_Known(self, node: Known) -> ast.expr:
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return Known(node.value)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        for index, part in enumerate(node.values):
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
                spec = "".join(v.value for v in getattr(part.format_spec, "values", ()))
                if isinstance(part.value, Known) and part.conversion == -1:
                    node.values[index] = ast.Constant(format(part.value.value, spec))
        if all(isinstance(part, ast.Constant) for part in node.values):
            return Known("".join(part.value for part in node.values))  # type: ignore[attr-defined]
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self.known:
            return copy.deepcopy(self.known[node.id])
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self.visit(node.value)
        return node.value if self._remember(node.target, node.value) else node

    def visit_Tuple(self, node: ast.Tuple) -> ast.expr:
        self.generic_visit(node)
        node.elts = [part for element in node.elts for part in _spread(element)]
        if _all_known(node.elts) and isinstance(node.ctx, ast.Load):
            if not any(element.label for element in node.elts):  # type: ignore[attr-defined]
                return Known(tuple(element.value for element in node.elts))  # type: ignore[attr-defined]
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        self.generic_visit(node)
        node.elts = [part for element in node.elts for part in _spread(element)]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.left, ast.Dict) and isinstance(node.right, Known):
            if _all_known([*node.left.keys, *node.left.values]):
                return _evaluated(node)
        return _evaluated(node) if _all_known([node.left, node.right]) else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        negation = isinstance(node.op, ast.Not)
        node.operand = self.test(node.operand) if negation else self.visit(node.operand)
        return _evaluated(node) if isinstance(node.operand, Known) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return _evaluated(node) if _all_known([node.left, *node.comparators]) else node

    def visit_BoolOp(self, node: ast.BoolOp, only_truth: bool = False) -> ast.expr:
        decisive = isinstance(node.op, ast.Or)
        values: list[ast.expr] = []
        for operand in node.values:
            value = self.test(operand) if only_truth else self.visit(operand)
            if isinstance(value, Known) and bool(value.value) == decisive:
                values = [value] if only_truth else [*values, value]
                break
            last = operand is node.values[-1]
            if not isinstance(value, Known) or (last and not (only_truth and values)):
                values.append(value)
        return ast.BoolOp(node.op, values) if values[1:] else values[0]

    def test(self, node: ast.expr) -> Any:
        """An expression of which only the truth matters. The kit's conditions change nothing."""
        return self.visit_BoolOp(node, True) if isinstance(node, ast.BoolOp) else self.visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if isinstance(test := self.test(node.test), Known):
            return self.visit(node.body if test.value else node.orelse)
        return ast.IfExp(test, self.visit(node.body), self.visit(node.orelse))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.slice, Known) and isinstance(node.ctx, ast.Load):
            if isinstance(node.value, Known):
                return _evaluated(node)
            if isinstance(table := node.value, ast.Dict) and _all_known(table.keys):
                keys = [key.value for key in table.keys]  # type: ignore[union-attr]
                return table.values[keys.index(node.slice.value)]
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.args = [part for argument in node.args for part in _spread(argument)]
        for spread in [k for k in node.keywords if not k.arg and isinstance(k.value, Known)]:
            node.keywords.remove(spread)
            options = spread.value.value.items()  # type: ignore[attr-defined]
            node.keywords += [ast.keyword(name, Known(value)) for name, value in options]
        values = [a.value for a in node.args if isinstance(a, Known)]
        known = len(values) == len(node.args) and not node.keywords
        match node:
            case ast.Call(ast.Name("getattr"), [owner, Known(value=str(name))]):
                return ast.Attribute(owner, name, ast.Load())
            case ast.Call(ast.Lambda(args=args, body=body), [], []) if not args.args:
                return body
            case ast.Call(ast.Name(name)) if known and name in _PURE:
                return Known(_PURE[name](*values))
            case ast.Call(ast.Attribute(Known(value=owner), name)) if known:
                if name in _PURE_METHODS:
                    result = getattr(owner, name)(*values)
                    return Known(tuple(result) if name == "items" else result)
        return node

    # Statements

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in statements:
            made = self.visit(statement)
            kept += made if isinstance(made, list) else [made]
            if kept and isinstance(kept[-1], _ENDS):
                break
        return kept

    def visit_Pass(self, node: ast.Pass) -> Any:
        return []

    def visit_Expr(self, node: ast.Expr) -> Any:
        node.value = self.visit(node.value)
        return [] if isinstance(node.value, Known | ast.Name | ast.Attribute) else node

    def visit_Assert(self, node: ast.Assert) -> Any:
        node.test = self.test(node.test)
        return [] if isinstance(node.test, Known) and node.test.value else node

    def _remember(self, target: ast.expr, value: ast.expr) -> bool:
        if isinstance(target, ast.Name) and isinstance(value, Known) and self.keeps(value.value):
            if self.bound[target.id] == 1 or not is_literal(value.value):
                self.known[target.id] = value
                return True
        return False

    def visit_Assign(self, node: ast.Assign) -> Any:
        value, target = self.visit(node.value), node.targets[0]
        node.targets = [self.visit(each) for each in node.targets]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple | Known):
            parts = value.elts if isinstance(value, ast.Tuple) else _spread(ast.Starred(value))
            left = [p for p in zip(target.elts, parts, strict=True) if not self._remember(*p)]
            if not left:
                return []
            targets, values = map(list, zip(*left, strict=True))
            node.targets = [ast.Tuple(targets, ast.Store()) if left[1:] else targets[0]]
            value = ast.Tuple(values, ast.Load()) if left[1:] else values[0]
        elif self._remember(target, value):
            return []
        node.value = value
        return [] if _path(value) and _path(value) == _path(node.targets[0]) else node

    def visit_If(self, node: ast.If) -> Any:
        if isinstance(test := self.test(node.test), Known):
            return self.block(node.body if test.value else node.orelse)
        body, otherwise = self.block(node.body), self.block(node.orelse)
        if not body and otherwise:
            return ast.If(ast.UnaryOp(ast.Not(), test), otherwise, [])
        binds = any(isinstance(part, ast.NamedExpr) for part in ast.walk(test))
        return ast.If(test, body, otherwise) if body else [ast.Expr(test)] * binds

    def visit_For(self, node: ast.For) -> Any:
        node.iter = self.visit(node.iter)
        items = node.iter.value if isinstance(node.iter, Known) else None
        jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        if items is not None and isinstance(node.target, ast.Name) and not jumps:
            if len(items) < 2 or all(map(callable, items)):
                unrolled = []
                for item in items:
                    self.known[node.target.id] = Known(item)
                    unrolled += self.block(copy.deepcopy(node.body))
                self.known.pop(node.target.id, None)
                return unrolled
        node.body = self.block(node.body)
        return node if node.body and items != () else []

    def visit_With(self, node: ast.With) -> Any:
        items = [self.visit(item) for item in node.items]
        node.items = [item for item in items if not isinstance(item.context_expr, Known)]
        node.body = self.block(node.body)
        return node if node.items and node.body else node.body

    def visit_Try(self, node: ast.Try) -> Any:
        node.body, node.finalbody = self.block(node.body), self.block(node.finalbody)
        for handler in node.handlers:
            handler.type = handler.type and self.visit(handler.type)
            handler.body = self.block(handler.body) or [ast.Pass()]
        return node if node.body else node.finalbody


def _path(node: ast.expr) -> str:
    """Of a name or of its attributes. Empty for anything else."""
    if isinstance(node, ast.Attribute):
        return (owner := _path(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _spread(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Starred) and isinstance(node.value, Known):
        return [Known(item) for item in node.value.value]
    if isinstance(node, ast.Starred) and isinstance(node.value, ast.Tuple):
        return node.value.elts
    return [node]
