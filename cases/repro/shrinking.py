"""Tidies the copied code: what is unused goes, and so does what every caller agrees on."""

import ast
import copy
from collections.abc import Iterator
from typing import Any

from . import inlining, sources
from .folding import Folder, Known
from .specializing import drop_parameters
from .trees import Trees, has_no_effect, passed, plain_name, rewrite, spreads

# Names that torch's objects have too, with what stands before the dot when they are ours.
_SHARED_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "Subject": dict.fromkeys(
        ("parameters", "backward", "dtype", "device"), ("subject", "reference")
    ),
    "Driver": dict.fromkeys(("backward", "optimizer"), ("driver",)),
    "Lora": {"weight": ()},  # only a user's model reads it
}


def shrink(definitions: dict[str, Any], roots: list[str], landmarks: tuple[str, ...]) -> None:
    """`landmarks` are the functions that stay, though they have one caller."""
    trees = Trees(definitions, roots)
    keep = (*landmarks, *map(plain_name, roots))
    while True:
        changes = [step(trees) for step in (_drop_methods, _settle_parameters, _settle_fields)]
        changes += [inlining.drop_locals(trees), inlining.methods(trees)]
        if not (any(changes) or inlining.functions(trees, keep)):
            break
    inlining.temporaries(trees)


def _is_own(node: ast.Attribute) -> bool:
    return plain_name(node.value) == "self"


def _reads(trees: Trees, key: str, name: str) -> tuple[list[ast.Attribute], list[ast.Attribute]]:
    """Where a class reads one of its members, and where others may."""
    inside = {id(node) for node in trees.nodes(ast.Attribute, key) if _is_own(node)}
    every = trees.attributes(name)
    others = [node for node in every if id(node) not in inside]
    if (owners := _SHARED_NAMES.get(plain_name(key), {}).get(name)) is not None:
        others = [
            node
            for node in others
            if (getattr(node.value, "attr", "") or plain_name(node.value)) in owners
            or plain_name(getattr(node.value, "func", None)) in ("float_model", "_given", *owners)
        ]
    return [node for node in every if id(node) in inside], others


def _drop_methods(trees: Trees) -> bool:
    """Those that nothing names. torch calls `forward` and `fsdp_*` by itself."""
    changed = False
    for key, kind in trees.each(ast.ClassDef):
        for method in [member for member in kind.body if isinstance(member, ast.FunctionDef)]:
            torchs = method.name == "forward" or method.name.startswith(("__", "fsdp_"))
            if not (torchs or any(_reads(trees, key, method.name))):
                kind.body.remove(method)
                trees.touch(key)
                changed = True
    return changed


def _withdraw(calls: list[ast.Call], index: int, name: str) -> None:
    for call in calls:
        del call.args[index : index + 1]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg != name]


def _agreed(calls: list[ast.Call], index: int, name: str, default: Any) -> ast.expr | None:
    """The one constant that all of the calls give."""
    values = [passed(call, index, name) or default for call in calls]
    spellings = {repr(v.value) if isinstance(v, Known) else getattr(v, "id", "") for v in values}
    constant = all(isinstance(v, Known) or "@" in getattr(v, "id", "") for v in values)
    return values[0] if constant and len(spellings) == 1 else None


def _functions(trees: Trees) -> Iterator[tuple[str, ast.FunctionDef, bool]]:
    """Each function and method, and whether it is called by the name of its definition."""
    for key, function in trees.each(ast.FunctionDef):
        yield key, function, True
    for key, kind in trees.each(ast.ClassDef):
        for method in kind.body:
            if isinstance(method, ast.FunctionDef) and key in trees.definitions:
                yield key, method, method.name == "__init__"


def _settle_parameters(trees: Trees) -> bool:
    changed = False
    for key, function, named in _functions(trees):
        while key in trees.definitions and _settle_a_parameter(trees, key, function, named):
            changed = True
    return changed


def _settle_a_parameter(trees: Trees, key: str, function: ast.FunctionDef, named: bool) -> bool:
    args = function.args
    if named:
        calls = trees.calls(key)
    elif args.defaults:  # some may be another class's, so only what none of them passes can go
        calls = [c for c in trees.nodes(ast.Call) if getattr(c.func, "attr", "") == function.name]
    else:
        return False
    names = [arg.arg for arg in args.args[function is not trees.definitions[key] :]]
    if not (calls and names) or any(map(spreads, calls)):
        return False
    defaults = dict(zip(reversed(names), reversed(args.defaults), strict=False))
    read, bound = sources.loads(function.body), sources.stores(function.body)
    recursive = [call for call in calls if any(call is c for c in trees.nodes(ast.Call, key))]
    for index, name in enumerate(names):
        given = [value for call in calls if (value := passed(call, index, name))]
        value = _agreed(calls, index, name, defaults.get(name))
        # A recursive call that only hands a parameter on does not use it.
        unused = read[name] == sum(plain_name(passed(c, index, name)) == name for c in recursive)
        if (named or not given) and not bound[name]:
            if value or (unused and all(map(has_no_effect, given))):
                users = trees.users(key) if given else []
                _withdraw(calls, index, name)
                drop_parameters(function, [name])
                Folder().function(function, {name: value} if value else {})
                trees.touch(key, *users)
                return True
    return False


def _settle_fields(trees: Trees) -> bool:
    """A dataclass's fields that nothing reads, or that always hold the same."""
    changed = False
    for key, kind in trees.each(ast.ClassDef):
        for field in [member for member in kind.body if isinstance(member, ast.AnnAssign)]:
            if key in trees.definitions and (calls := trees.calls(key)):
                changed |= _settle_a_field(trees, key, field, calls)
    return changed


def _settle_a_field(trees: Trees, key: str, field: ast.AnnAssign, calls: list[ast.Call]) -> bool:
    kind, name = trees.definitions[key], plain_name(field.target)
    index = [member for member in kind.body if isinstance(member, ast.AnnAssign)].index(field)
    own, others = _reads(trees, key, name)
    replaced = [c for c in trees.nodes(ast.Call) if plain_name(c.func) == "replace"]
    written = trees.attributes(name, ast.Store) or any(passed(c, 9, name) for c in replaced)
    value = None if written else _agreed(calls, index, name, field.value)
    # A tuple may be unpacked, so only what no caller gives it can go.
    if not kind.decorator_list and any(passed(call, index, name) for call in calls):
        return False
    if (own and not value) or (others and not own):
        return False
    rewrite(kind, lambda node: copy.deepcopy(value) if node in own else None)
    touched = [key]
    if not others:
        kind.body.remove(field)
        _withdraw(calls, index, name)
        _withdraw(replaced, 9, name)
        touched += trees.users(key)
        for user, definition in trees.definitions.items() if written else ():
            if sum(_drop_write(statement, name) for statement in trees.nodes(ast.Assign, user)):
                rewrite(definition, lambda node: ast.Pass() if _is_emptied(node) else None)
                touched.append(user)
    trees.touch(*touched)
    return True


def _drop_write(statement: ast.Assign, name: str) -> bool:
    target, value = statement.targets[0], statement.value
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    names = [getattr(each, "attr", "") for each in targets]
    if name not in names:
        return False
    values: list[Any] = [value]
    if isinstance(target, ast.Tuple):
        values = value.elts if isinstance(value, ast.Tuple) else [*map(Known, value.value)]  # type: ignore[attr-defined]
    del targets[names.index(name)], values[names.index(name)]
    statement.targets[0] = ast.Tuple(targets, ast.Store())
    statement.value = ast.Tuple(values, ast.Load())
    return True


def _is_emptied(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign) and getattr(node.targets[0], "elts", None) == []
