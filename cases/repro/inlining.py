"""Puts small functions and short-lived variables where they are used, to be read in order."""

import ast
import copy
from typing import Any

from . import sources
from .folding import Known, is_literal
from .trees import Trees, blocks, has_no_effect, passed, plain_name, rewrite, substituted, width

_WIDEST = 130  # characters in a statement
_LATER = (ast.Lambda, *sources.COMPREHENSIONS)


def drop_locals(trees: Trees) -> bool:
    """Assignments and inner functions that nothing reads, and names for another name."""
    changed = False
    for key in list(trees.definitions):
        while key in trees.definitions and any(
            map(_drop_a_local, trees.nodes(ast.FunctionDef, key))
        ):
            trees.touch(key)
            changed = True
    return changed


def _drop_a_local(function: ast.FunctionDef) -> bool:
    read, bound = sources.loads(function), sources.stores(function.body)
    parameters = sources.parameters(function)
    for block in blocks(function):
        for index, statement in enumerate(block):
            match statement, block[index + 1 : index + 2]:
                case ast.FunctionDef(name), _ if not read[name]:
                    block[index] = ast.Pass()
                case ast.Assign([ast.Name(name)], value), _ if not read[name]:
                    block[index] = ast.Pass() if has_no_effect(value) else ast.Expr(value)
                case ast.Assign([ast.Name(name)], value), [ast.Return(returned)] if (
                    returned
                    and read[name] == sources.loads(returned)[name] == 1
                    and (isinstance(returned, ast.Name) or isinstance(value, ast.Dict))
                ):
                    block[index : index + 2] = [substituted(block[index + 1], {name: value})]
                case ast.Assign([ast.Name(name)], value), _ if (
                    bound[name] == 1
                    and name not in parameters
                    and (
                        _is_imported(value)
                        or (plain_name(value) in parameters and not bound[plain_name(value)])
                    )
                ):
                    block[index] = ast.Pass()
                    substituted(function, {name: value})
                case _:
                    continue
            return True
    return False


def _is_imported(node: ast.expr) -> bool:
    return ":" in getattr(node.value if isinstance(node, ast.Attribute) else node, "id", "")


def temporaries(trees: Trees) -> None:
    """Variables that only the next statement reads."""
    for function in trees.nodes(ast.FunctionDef):
        read, bound = sources.loads(function), sources.stores(function.body)
        for block in blocks(function):
            for index in reversed(range(len(block) - 1)):
                match block[index], block[index + 1]:
                    case ast.Assign([ast.Name(name)], value), (
                        ast.Assign() | ast.Expr() | ast.Return() as reader
                    ) if read[name] == bound[name] and _comes_first(name, value, reader):
                        merged = substituted(copy.deepcopy(reader), {name: value})
                        if width(merged) < _WIDEST:
                            block[index : index + 2] = [merged]


def _comes_first(name: str, value: ast.expr, reader: ast.stmt) -> bool:
    """It is read once, and its value would be the same there."""
    if sources.loads(reader)[name] != 1:
        return False
    for node in sources.walk(reader):
        inside = isinstance(node, ast.expr) and sources.loads(node)[name]
        if inside and isinstance(node, (*_LATER, ast.IfExp, ast.BoolOp)):
            return False
        if not inside and isinstance(node, ast.Call) and not has_no_effect(value):
            return False
    return True


def _arguments(function: ast.FunctionDef, call: ast.Call, first: int = 0) -> Any:
    """Each parameter's value in a call, or None if that takes more than names to say."""
    args = function.args
    if args.vararg or args.kwarg or args.kwonlyargs or function.decorator_list:
        return None
    names = [arg.arg for arg in args.args[first:]]
    defaults = dict(zip(reversed(names), reversed(args.defaults), strict=False))
    return {name: passed(call, i, name) or defaults[name] for i, name in enumerate(names)}


def _would_capture(body: Any, values: dict[str, ast.expr]) -> bool:
    """A name in one of the values would mean something else in the body."""
    nodes = sources.walk(body)
    inner = {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    inner |= {n.arg for n in nodes if isinstance(n, ast.arg)}
    return bool(inner & {*sources.loads([*values.values()]), *values})


def _expression(function: ast.FunctionDef, values: dict[str, ast.expr] | None) -> Any:
    """The function's one expression with the values put in, if that changes no meaning."""
    match function.body:
        case [ast.Return(ast.expr() as body) | ast.Expr(ast.Call() as body)] if values is not None:
            read, later = (
                sources.loads(body),
                any(isinstance(n, _LATER) for n in sources.walk(body)),
            )
            safe = (has_no_effect(v) or (read[n] == 1 and not later) for n, v in values.items())
            if all(safe) and not _would_capture(body, values):
                return substituted(copy.deepcopy(body), values)
    return None


def _replace(trees: Trees, users: list[str], old: Any, new: Any) -> None:
    for user in users:
        rewrite(trees.definitions[user], lambda node: new if node is old else None)
    trees.touch(*users)


def methods(trees: Trees) -> bool:
    """Short ones that only their own class calls."""
    for key, kind in trees.each(ast.ClassDef):
        for method in [member for member in kind.body if isinstance(member, ast.FunctionDef)]:
            named = [n for n in trees.nodes(ast.FunctionDef) if n.name == method.name]
            if method.body[1:] or named[1:]:  # a subclass may override it
                continue
            uses = trees.attributes(method.name)
            calls = [call for call in trees.nodes(ast.Call, key) if call.func in uses]
            if (
                calls
                and len(calls) == len(uses)
                and all(plain_name(u.value) == "self" for u in uses)
            ):
                made = _expression(method, _arguments(method, calls[0], 1))
                if made and width(made) < 60:
                    _replace(trees, [key], calls[0], made)
                    return True
    return False


def functions(trees: Trees, landmarks: tuple[str, ...]) -> bool:
    changed = False
    for key, function in trees.each(ast.FunctionDef):
        if plain_name(key) not in landmarks and key not in trees.users(key):
            while key in trees.definitions and _inline_a_use(trees, key, function):
                changed = True
    return changed


def _inline_a_use(trees: Trees, key: str, function: ast.FunctionDef) -> bool:
    calls, users, anonymous = trees.calls(key), trees.users(key), plain_name(key) == "function"
    if not calls:
        match function.body:
            case [ast.Return(ast.expr() as body)] if anonymous:
                for user in users:
                    substituted(trees.definitions[user], {key: ast.Lambda(function.args, body)})
                trees.touch(*users)
                return True
        return False
    made = [_expression(function, _arguments(function, call)) for call in calls]
    if all(made) and max(map(width, made)) < (90 if anonymous or not calls[1:] else 45):
        _replace(trees, users, calls[0], made[0])
        return True
    short = sum(map(len, blocks(function))) <= 2 and not isinstance(function.body[-1], ast.Return)
    if short or not calls[1:]:
        for user in users:
            if any(_splice(c, function, calls[0]) for c in trees.nodes(ast.FunctionDef, user)):
                trees.touch(user)
                return True
    return False


def _splice(caller: ast.FunctionDef, function: ast.FunctionDef, call: ast.Call) -> bool:
    """Put a function's statements in place of the statement that is a call of it."""
    places = (
        (b, i) for b in blocks(caller) for i, s in enumerate(b) if getattr(s, "value", 0) is call
    )
    block, index = next(places, ([], 0))
    values = _arguments(function, call)
    if not block or values is None or any(isinstance(n, ast.Yield) for n in sources.walk(function)):
        return False
    statement, body = block[index], copy.deepcopy(function.body)
    exits = [s for each in blocks(ast.Module(body, [])) for s in each if isinstance(s, ast.Return)]
    if exits != [body[-1]] and (exits or not isinstance(statement, ast.Expr)):
        return False
    bound = sources.stores(body)
    given = {name: value for name, value in values.items() if not bound[name] and _is_plain(value)}
    # A parameter that is rebound may keep the name of what the call is assigned to.
    target = plain_name(getattr(statement, "targets", [None])[0])
    shared = {target} if plain_name(values.get(target)) == target else set()
    taken = {*sources.loads(caller), *sources.stores(caller.body), *sources.parameters(caller)}
    if ({*bound, *values} - {*given}) & (taken - shared) or _would_capture(body, given):
        return False
    body = [substituted(each, given) for each in body]
    if exits:
        statement.value, body[-1] = body[-1].value, statement  # type: ignore[attr-defined]
    rest = ((name, value) for name, value in values.items() if name not in given)
    block[index : index + 1] = [
        *(ast.Assign([ast.Name(name, ast.Store())], value, lineno=0) for name, value in rest),
        *body,
    ]
    return True


def _is_plain(node: ast.expr) -> bool:
    if isinstance(node, Known):
        return is_literal(node.value)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_plain(node.value))
