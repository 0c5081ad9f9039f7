"""An outside adapter's code as its author wrote it, with the plug-in API that it imports."""

import ast
import importlib.util
import inspect
import sys
from pathlib import Path

from qfsdp_matrix import Adapter, Recipe

_API = ("qfsdp_matrix", "qfsdp_matrix.adapter")


def verbatim(adapter: Adapter, recipe: Recipe, cannot_tell: int) -> str:
    """It ends by making `ADAPTER` and `RECIPE`."""
    api = ast.parse(inspect.getsource(sys.modules[Adapter.__module__]))
    for node in ast.walk(api):  # its documentation is no part of the cell
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            kept = [s for s in node.body if not (isinstance(s, ast.Expr) or _is_future(s))]
            node.body = kept or [ast.Pass()]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
            for argument in node.args.args:
                argument.annotation = None
    module = sys.modules[type(adapter).__module__]
    own = _file(Path(inspect.getfile(module)), module.__package__ or "", set(), cannot_tell)
    retyped = f"RECIPE = Recipe(**vars(RECIPE) | {{'dtype': {recipe.dtype!r}}})"
    return "\n\n".join([ast.unparse(api), own, f"{_made(adapter, recipe)}\n{retyped}"])


def by_name(adapter: Adapter, recipe: Recipe) -> str:
    """The same two names, for a program that can import the adapter."""
    module = sys.modules[type(adapter).__module__]
    home = module.__name__ if module.__package__ else Path(inspect.getfile(module)).stem
    return f"from {home} import {type(adapter).__name__}\n{_made(adapter, recipe)}"


def _made(adapter: Adapter, recipe: Recipe) -> str:
    return (
        f"ADAPTER = {type(adapter).__name__}()\n"
        f"RECIPE = next(recipe for recipe in ADAPTER.recipes if recipe.name == {recipe.name!r})"
    )


def _is_future(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _file(path: Path, package: str, seen: set[Path], cannot_tell: int) -> str:
    """After the files beside it that it imports, since the script will not have those."""
    seen.add(path)
    source = importlib.util.decode_source(path.read_bytes())
    tree, lines, before = ast.parse(source), source.split("\n"), []
    for node in ast.walk(tree):
        instead: list[str] | None = None
        if _is_future(node) or (node in tree.body and _only_as_a_program(node)):
            instead = []
        elif isinstance(node, ast.ImportFrom | ast.Import):
            instead = []
            for alias in node.names:
                home = alias.name if isinstance(node, ast.Import) else node.module or ""
                if level := getattr(node, "level", 0):
                    home = importlib.util.resolve_name("." * level + home, package)
                beside = path.with_name(f"{home}.py")
                copied = beside.is_file() and beside != path and not package
                if copied and beside not in seen:
                    before.append(_file(beside, "", seen, cannot_tell))
                inside = copied or (home in _API and alias.name not in ("native", "shardable"))
                instead += _import(node, home, alias, inside, node in tree.body, cannot_tell)
        if instead is not None and isinstance(node, ast.stmt) and node.end_lineno:
            indent = " " * node.col_offset
            text = "\n".join(indent + line for line in instead or ["pass"] * bool(indent))
            span = node.end_lineno - node.lineno + 1
            lines[node.lineno - 1 : node.end_lineno] = [text or "\0", *["\0"] * (span - 1)]
    return "\n\n".join([*before, "\n".join(line for line in lines if line != "\0").strip()])


def _only_as_a_program(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _import(
    node: ast.stmt, home: str, alias: ast.alias, inside: bool, top: bool, cannot_tell: int
) -> list[str]:
    whole = isinstance(node, ast.Import)
    if inside and whole:
        return [f"{alias.asname or alias.name} = sys.modules[__name__]"]
    if inside:
        return [f"{alias.asname} = {alias.name}"] if alias.asname else []
    line = ast.unparse(ast.Import([alias]) if whole else ast.ImportFrom(home, [alias], 0))
    if not top or home.partition(".")[0] in ("torch", *sys.stdlib_module_names):
        return [line]
    excuse = f"    sys.exit(print(f'cannot tell: {{error!r}}') or {cannot_tell})"
    return ["try:", f"    {line}", "except ImportError as error:", excuse]
