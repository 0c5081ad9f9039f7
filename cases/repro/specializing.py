"""Copies the functions that a cell calls, each with the set-up's values put in.

A top-level name of the script is `name@origin` until it is printed, so that none can clash.
"""

import ast
import copy
import dataclasses
import enum
import importlib
import inspect
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch

from . import sources
from .folding import Folder, Known, is_literal

_PUBLIC_HOMES = ("torch.distributed.fsdp", "qfsdp_matrix.shardable")
_BOOKKEEPING = ("metrics", "closest", "_note", "faults")


class Variable:
    """Stands in a set-up for what only the running script knows, such as its rank."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _unknown(self, *_: object) -> NoReturn:
        raise TypeError(f"{self.name} is not known yet")

    __bool__ = __eq__ = __ne__ = __hash__ = _unknown


def symbol(key: str) -> ast.Name:
    return ast.Name(key, ast.Load())


@dataclasses.dataclass
class Program:
    copied: tuple[str, ...]
    """The packages whose code is copied. Any other is imported."""
    settings: tuple[type, ...]
    """The kinds of object that are looked into now, and that the script never has."""
    named: dict[int, str]
    """By their ids, the objects that the script has under a name."""
    definitions: dict[str, Any] = dataclasses.field(default_factory=dict)
    _variants: dict[Any, tuple[str, object]] = dataclasses.field(default_factory=dict)

    def is_ours(self, thing: Any) -> bool:
        name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
        return (name or "").startswith(self.copied)

    def is_code(self, value: Any) -> bool:
        if isinstance(value, MethodType):
            return id(value.__self__) not in self.named and self.is_code(value.__func__)
        if isinstance(value, partial):
            return self.is_code(value.func)
        plain = getattr(value, "__wrapped__", value)  # under `cache`
        return isinstance(plain, FunctionType) and self.is_ours(plain)

    def is_setting(self, value: Any) -> bool:
        module = isinstance(value, ModuleType) and self.is_ours(value)
        return module or isinstance(value, self.settings) or self.is_code(value)

    def imported(self, module: str | None, alias: ast.alias) -> ast.Name:
        name = sources.bound_by(alias)
        key = f"{name}@{module or ''}:{name if not (module or alias.asname) else alias.name}"
        statement = ast.ImportFrom(module, [], 0) if module else ast.Import([])
        names = self.definitions.setdefault(key, statement).names
        if alias.name not in [other.name for other in names]:  # as in `import a.b, a.c`
            names.append(ast.alias(alias.name, alias.asname))
        return symbol(key)

    def member(self, module: ModuleType, name: str) -> ast.expr:
        """One of a copied module's top-level names."""
        node, value = sources.binding(module, name), getattr(module, name, None)
        if isinstance(node, ast.Import | ast.ImportFrom):
            alias = next(alias for alias in node.names if sources.bound_by(alias) == name)
            if isinstance(value, ModuleType) and self.is_ours(value):
                return Known(value)
            if isinstance(node, ast.Import):
                return self.imported(None, alias)
            home = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.__package__
            )
            if home.startswith(self.copied):
                return self.member(sys.modules[home], alias.name)
            if not (isinstance(value, type) and self.is_ours(value)):
                return self.imported(home, alias)
        if isinstance(value, type) and self.is_ours(value):
            return self.copy_class(value)
        if self.is_setting(value) or isinstance(value, dict) or is_literal(value):
            worth_its_name = type(value) is int and not name.startswith("_")
            return Known(value, name if worth_its_name else "")
        if (key := f"{name}@{module.__name__}") not in self.definitions:
            assert isinstance(node, ast.Assign | ast.AnnAssign) and node.value
            made = Specializer(self, module).visit(copy.deepcopy(node.value))
            target = ast.Name(key, ast.Store())
            self.definitions[key] = ast.Assign([target], self.spelled(made), lineno=0)
        return symbol(key)

    def copy_class(self, kind: type) -> ast.Name:
        if (key := f"{kind.__name__}@{kind.__module__}") not in self.definitions:
            module = sys.modules[kind.__module__]
            node = self.definitions[key] = copy.deepcopy(sources.binding(module, kind.__name__))
            assert isinstance(node, ast.ClassDef)
            folder, body, node.name = Specializer(self, module), node.body, key
            node.bases = [folder.visit(base) for base in node.bases]
            node.decorator_list = [folder.visit(each) for each in node.decorator_list]
            node.body = []
            for member in body:
                if isinstance(member, ast.AnnAssign):  # a field, which must keep an annotation
                    simple = isinstance(member.annotation, ast.Name | ast.Attribute)
                    kept = simple and not folder.is_copied(member.annotation)
                    member.annotation = (
                        folder.visit(member.annotation) if kept else symbol("object")
                    )
                    member.value = member.value and folder.visit(member.value)
                    node.body.append(member)
                else:
                    node.body += folder.block([member])
            self.spelled(node)
        return symbol(key)

    def copy_function(self, function: FunctionType, given: dict[str, Known]) -> str:
        """The copy that lacks the parameters for which there are values."""
        variant = function, tuple((name, id(known.value)) for name, known in given.items())
        if variant not in self._variants:
            inner = inspect.unwrap(function)
            module = sys.modules[inner.__module__]
            name = inner.__name__ if inner.__name__ != "<lambda>" else "function"
            key = f"{name}@{module.__name__}#{len(self._variants)}"
            self._variants[variant] = key, given  # kept alive, so that the ids stay theirs
            found = copy.deepcopy(sources.definition(module, inner.__code__))
            decorators = [] if inner is function else found.decorator_list  # type: ignore[union-attr]
            node = ast.FunctionDef(key, found.args, sources.body_of(found), decorators, lineno=0)
            drop_parameters(node, given)
            cells = inspect.getclosurevars(inner).nonlocals
            folder = Specializer(self, module, given.get("self"), cells.get("__class__"))
            values = {name: self.known(value) for name, value in cells.items()} | dict(given)
            self.definitions[key] = node
            folder.function(node, values)
            if self.result_of(key) is None:
                self.spelled(node)
        return self._variants[variant][0]

    def result_of(self, key: str) -> Known | None:
        """What a copy returns, if it does nothing else."""
        match self.definitions[key].body:
            case [ast.Pass()]:
                return Known(None)
            case [ast.Return(Known() as result)]:
                return result
        return None

    def known(self, value: Any) -> ast.expr:
        return symbol(value.name) if isinstance(value, Variable) else Known(value)

    def spelled(self, node: Any) -> Any:
        """With code for each known value that is no literal."""
        program = self

        class Spelling(ast.NodeTransformer):
            def visit_Known(self, known: Known) -> ast.expr:
                return known if _is_data(known.value) else program.spell(known.value)

        return Spelling().visit(node)

    def spell(self, value: Any) -> ast.expr:
        if id(value) in self.named:
            return symbol(self.named[id(value)])
        if isinstance(value, MethodType) and id(value.__self__) in self.named:
            return ast.Attribute(self.spell(value.__self__), value.__name__, ast.Load())
        if self.is_code(value):
            function, given = _unbound(value)
            return symbol(self.copy_function(function, given))
        if isinstance(value, torch.dtype):
            torch_ = self.imported(None, ast.alias("torch"))
            return ast.Attribute(torch_, str(value).removeprefix("torch."), ast.Load())
        if isinstance(value, enum.Enum):
            return ast.Attribute(self.spell(type(value)), value.name, ast.Load())
        if isinstance(value, tuple | list):
            kind = ast.Tuple if isinstance(value, tuple) else ast.List
            return kind([self.spell(item) for item in value], ast.Load())
        if isinstance(value, dict):
            return ast.Dict(list(map(self.spell, value)), list(map(self.spell, value.values())))
        if isinstance(value, type) and self.is_ours(value):
            return self.copy_class(value)
        if isinstance(value, type | FunctionType):
            loaded = (sys.modules[name] for name in _PUBLIC_HOMES if name in sys.modules)
            homes = (m.__name__ for m in loaded if getattr(m, value.__name__, None) is value)
            return self.imported(next(homes, value.__module__), ast.alias(value.__name__))
        if dataclasses.is_dataclass(value) and not self.is_setting(value):
            fields = (
                (f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value)
            )
            chosen = [ast.keyword(n, self.spell(v)) for n, v, default in fields if v != default]
            return ast.Call(self.spell(type(value)), [], chosen)
        if not is_literal(value):
            raise TypeError(f"a script cannot hold a {type(value).__name__}")
        return ast.Constant(value)


def _is_data(value: Any) -> bool:
    """It stays known for `shrinking`, which may have more to fold."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return is_literal(value)


def _unbound(code: Any, arguments: list[Any] | None = None) -> tuple[Any, dict[str, Known]]:
    """The plain function under a method or a `partial`, and what those give its parameters."""
    if isinstance(code, partial):
        return _unbound(code.func, [*code.args, *(arguments or [])])
    if isinstance(code, MethodType):
        return _unbound(code.__func__, [code.__self__, *(arguments or [])])
    names = inspect.signature(code).parameters
    return code, {name: Known(value) for name, value in zip(names, arguments or [], strict=False)}


def drop_parameters(node: sources.Function, names: Any) -> None:
    args = node.args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    kept = [(a, d) for a, d in zip(args.args, defaults, strict=True) if a.arg not in names]
    args.args, args.defaults = [a for a, _ in kept], [d for _, d in kept if d is not None]


class Specializer(Folder):
    def __init__(
        self, program: Program, module: ModuleType, this: Known | None = None, kind: Any = None
    ) -> None:
        super().__init__()
        self._program, self._module, self._this, self._kind = program, module, this, kind

    def keeps(self, value: Any) -> bool:
        return is_literal(value) or self._program.is_setting(value)

    def is_copied(self, node: ast.expr) -> bool:
        name = node.id if isinstance(node, ast.Name) else ""
        return self._program.is_ours(getattr(self._module, name, None)) or name == "Any"

    def function(self, node: Any, given: dict[str, ast.expr] | None = None) -> Any:
        for part in ast.walk(node.args):
            if isinstance(part, ast.arg):
                part.annotation = None
        node.returns = None
        return super().function(node, given)

    visit_FunctionDef = visit_Lambda = function

    def visit(self, node: Any) -> Any:
        match node:
            case (
                ast.Assign([part]) | ast.AugAssign(part) | ast.Expr(ast.Call(part)) | ast.If(part)
            ) if any(getattr(each, "attr", "") in _BOOKKEEPING for each in ast.walk(part)):
                return []
        return super().visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value and isinstance(node.target, ast.Name):
            return self.visit(ast.Assign([node.target], node.value, lineno=0))
        return []

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        """To the top of the script."""
        for alias in node.names:
            name = self._program.imported(getattr(node, "module", None), alias)
            self.known[sources.bound_by(alias)] = name
        return []

    visit_ImportFrom = visit_Import

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.bound or not sources.binding(self._module, node.id):
            return super().visit_Name(node)
        return self._program.member(self._module, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        match node.value:
            case ast.Call(ast.Name("super")) if self._this:
                return Known(getattr(super(self._kind, self._this.value), node.attr))
        node.value = self.visit(node.value)
        if not (isinstance(node.value, Known) and self._program.is_setting(node.value.value)):
            return node
        owner, program = node.value.value, self._program
        if isinstance(owner, ModuleType):
            return program.member(owner, node.attr)
        getter = getattr(type(owner), node.attr, None)
        if isinstance(getter, cached_property):
            key = program.copy_function(getter.func, {"self": Known(owner)})  # type: ignore[arg-type]
            if program.definitions[key].body[1:]:  # one expression is as well repeated
                cache = program.imported("functools", ast.alias("cache"))
                program.definitions[key].decorator_list = [cache]
            return ast.Call(symbol(key), [], [])
        try:
            return program.known(getattr(owner, node.attr))
        except TypeError:  # it depends on a Variable
            assert isinstance(getter, property)
            return self._call(MethodType(getter.fget, owner), [], [])  # type: ignore[arg-type]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        call = super().visit_Call(node)
        if not isinstance(call, ast.Call):
            return call
        if isinstance(call.func, Known) and self._program.is_code(call.func.value):
            return self._call(call.func.value, call.args, call.keywords)
        # These make one setting from another.
        makers: dict[str, Callable[..., Any]] = {"replace": dataclasses.replace, "partial": partial}
        make = makers.get(getattr(call.func, "id", "").partition("@")[0])
        parts: list[Any] = [*call.args, *(keyword.value for keyword in call.keywords)]
        if make and all(isinstance(part, Known) for part in parts):
            options: Any = {k.arg: k.value.value for k in call.keywords}  # type: ignore[attr-defined]
            return Known(make(*(a.value for a in parts[: len(call.args)]), **options))
        return call

    def _call(self, code: Any, arguments: list[ast.expr], keywords: list[ast.keyword]) -> ast.expr:
        program = self._program
        function, given = _unbound(code)
        free = [name for name in inspect.signature(function).parameters if name not in given]
        left: list[ast.expr] = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, Known) and self._is_taken_in(argument.value):
                given[free[index]] = argument
            else:
                left.append(argument)
        key = program.copy_function(function, given)
        return program.result_of(key) or ast.Call(symbol(key), left, keywords)

    def _is_taken_in(self, value: Any) -> bool:
        """A function that takes a set-up cannot be passed at run time, and any other can."""
        if not self._program.is_code(value):
            return self._program.is_setting(value)
        function, given = _unbound(value)
        return "setup" in inspect.signature(function).parameters.keys() - given.keys()
