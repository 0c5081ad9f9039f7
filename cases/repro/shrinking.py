"""Tidies the copied code: what is unused goes, and so does what every caller agrees on."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from . import sources
from .folding import Folder, Known, is_literal
from .specializing import drop_parameters

Definitions = dict[str, Any]
_WIDEST = 150  # characters in a statement, past which a call is clearer than its function's body


def shrink(definitions: Definitions, roots: list[str], landmarks: tuple[str, ...]) -> None:
    """`landmarks` are the functions that stay, though they have one caller."""
    steps: tuple[Callable[[Definitions], bool], ...] = (
        _drop_members,
        _drop_locals,
        _settle_parameters,
        _settle_fields,
        _inline_methods,
        lambda found: _inline_functions(found, (*landmarks, *map(_name, roots))),
    )
    changed = True
    while changed:
        changed = False
        for step in steps:
            _drop_unreachable(definitions, roots)
            if step(definitions):
                changed = True
                for node in definitions.values():
                    Folder().visit(node)


def _name(key: str) -> str:
    return key.partition("@")[0]


def _nodes(definitions: Definitions, kind: Any) -> Iterator[Any]:
    return (n for top in definitions.values() for n in ast.walk(top) if isinstance(n, kind))


def _attributes(definitions: Definitions, context: type) -> Counter[str]:
    return Counter(n.attr for n in _nodes(definitions, ast.Attribute) if isinstance(n.ctx, context))


def _classes(definitions: Definitions) -> list[ast.ClassDef]:
    return [node for node in definitions.values() if isinstance(node, ast.ClassDef)]


def _rewrite(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Replace each node for which `change` returns something, from the leaves up."""

    class Rewriting(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            return node if (made := change(node)) is None else made

    return Rewriting().visit(tree)


def _same(a: ast.expr, b: ast.expr) -> bool:
    if isinstance(a, Known) and isinstance(b, Known):
        return repr(a.value) == repr(b.value)
    return isinstance(a, ast.Name) and isinstance(b, ast.Name) and a.id == b.id


def _is_constant(node: ast.expr | None) -> bool:
    return isinstance(node, Known) or (isinstance(node, ast.Name) and "@" in node.id)


def _has_no_effect(node: ast.expr) -> bool:
    called = (n.func for n in ast.walk(node) if isinstance(n, ast.Call))
    return all(_name(getattr(f, "id", "")) in ("derive_seed", "blocks") for f in called)


def _drop_unreachable(definitions: Definitions, roots: list[str]) -> None:
    reached, todo = set(), list(roots)
    while todo:
        if (key := todo.pop()) in definitions and key not in reached:
            reached.add(key)
            todo += sources.loads(definitions[key])
    for key in definitions.keys() - reached:
        del definitions[key]


def _drop_members(definitions: Definitions) -> bool:
    """Methods that nothing names. torch calls `forward` and `fsdp_*`, and may read a `weight`."""
    used, changed = _attributes(definitions, ast.Load), False
    for kind in _classes(definitions):
        for method in [m for m in kind.body if isinstance(m, ast.FunctionDef)]:
            foreign = method.name == "forward" or method.name.startswith(("__", "fsdp_"))
            # `parameters` and `backward` are torch's names too, so look at who is asked.
            if method.name in ("parameters", "backward", "optimizer") and not kind.bases:
                asked = "driver" if "Driver" in kind.name else "subject"
                used[method.name] = sum(
                    node.attr == method.name and _is_a(node.value, asked)
                    for node in _nodes(definitions, ast.Attribute)
                )
            elif method.name == "weight":  # only a user's model does
                used[method.name] = 0
            if not (foreign or used[method.name]):
                kind.body.remove(method)
                changed = True
    return changed


def _is_a(node: ast.expr, kind: str) -> bool:
    if kind == "driver":
        return getattr(node, "attr", "") == "driver"
    if isinstance(node, ast.Call):  # a subject, straight from one of the script's functions
        return isinstance(node.func, ast.Name)
    return getattr(node, "id", "") in ("subject", "reference")


def _drop_locals(definitions: Definitions) -> bool:
    """Assignments and inner functions that nothing reads, and tables that are read once."""
    changed = False
    for function in list(_nodes(definitions, ast.FunctionDef)):
        read, bound = sources.loads(function), sources.stores(function.body)
        for block in _blocks(function):
            for index, statement in reversed(list(enumerate(block))):
                match statement, block[index + 1 : index + 2]:
                    case ast.FunctionDef(name), _ if not read[name]:
                        block[index] = ast.Pass()
                    case ast.Assign([ast.Name(name)], value), _ if "@" in name:
                        continue
                    case ast.Assign([ast.Name(name)], value), _ if not read[name]:
                        block[index] = ast.Pass() if _has_no_effect(value) else ast.Expr(value)
                    case ast.Assign([ast.Name(name)], value), [ast.Return(returned)] if (
                        returned
                        and read[name] == bound[name] == sources.loads(returned)[name] == 1
                        and (isinstance(returned, ast.Name) or isinstance(value, ast.Dict))
                    ):
                        block[index : index + 2] = [_substituted(block[index + 1], {name: value})]
                    case ast.Assign([ast.Name(name)], ast.Name() | ast.Attribute() as value), _ if (
                        bound[name] == 1
                        and name not in sources.parameters(function)
                        and _never_changes(value, function)
                    ):
                        block[index] = ast.Pass()
                        _substituted(function, {name: value})
                    case _:
                        continue
                changed = True
                read = sources.loads(function)
    return changed


def _never_changes(node: ast.expr, function: ast.FunctionDef) -> bool:
    if isinstance(node, ast.Attribute):  # of a module
        return "@" in getattr(node.value, "id", "") and ":" in node.value.id  # type: ignore[attr-defined]
    name = node.id  # type: ignore[attr-defined]
    return "@" in name or (
        name in sources.parameters(function) and not sources.stores(function.body)[name]
    )


def _blocks(node: ast.AST) -> Iterator[list[Any]]:
    """Its lists of statements, the innermost first, and none of an inner function."""
    for field in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, field, None), list):
            for statement in block:
                if not isinstance(statement, ast.FunctionDef):
                    yield from _blocks(statement)
            yield block


def _substituted(node: Any, values: dict[str, ast.expr]) -> Any:
    def change(part: Any) -> Any:
        if isinstance(part, ast.Name) and part.id in values and isinstance(part.ctx, ast.Load):
            return copy.deepcopy(values[part.id])
        return None

    return _rewrite(node, change)


def _calls(definitions: Definitions, key: str) -> list[ast.Call] | None:
    """Every call of a function or class, or None if it is also used in another way."""
    calls = [c for c in _nodes(definitions, ast.Call) if getattr(c.func, "id", None) == key]
    spreads = any(isinstance(a, ast.Starred) for c in calls for a in c.args) or any(
        not keyword.arg for call in calls for keyword in call.keywords
    )
    tested = sum(
        getattr(call.func, "id", "") == "isinstance" and sources.loads(call.args[1])[key]
        for call in _nodes(definitions, ast.Call)
    )
    uses = sum(sources.loads(node)[key] for node in definitions.values())
    return calls if calls and uses == len(calls) + tested and not spreads else None


def _passed(call: ast.Call, index: int, name: str) -> ast.expr | None:
    if index < len(call.args):
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _withdraw(calls: list[ast.Call], index: int, name: str) -> None:
    for call in calls:
        del call.args[index : index + 1]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg != name]


def _agreed(calls: list[ast.Call], index: int, name: str, default: Any) -> ast.expr | None:
    values = [_passed(call, index, name) or default for call in calls]
    return (
        values[0] if _is_constant(values[0]) and all(_same(v, values[0]) for v in values) else None
    )


def _signatures(definitions: Definitions) -> Iterator[tuple[ast.FunctionDef, int, Any, bool]]:
    """Each function, where its own parameters begin, its calls, and whether they surely are its."""
    for key, node in list(definitions.items()):
        if isinstance(node, ast.FunctionDef):
            yield node, 0, _calls(definitions, key), True
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                yield method, 1, _calls(definitions, key), True
            elif isinstance(method, ast.FunctionDef) and method.args.defaults:
                named = (
                    c for c in _nodes(definitions, ast.Call) if isinstance(c.func, ast.Attribute)
                )
                yield method, 1, [c for c in named if c.func.attr == method.name], False


def _settle_parameters(definitions: Definitions) -> bool:
    changed = False
    for function, first, calls, sure in _signatures(definitions):
        for index in reversed(range(len(function.args.args) - first) if calls else ()):
            args = function.args
            name, from_end = args.args[first + index].arg, len(args.args) - first - index
            default = args.defaults[-from_end] if from_end <= len(args.defaults) else None
            passed = [_passed(call, index, name) for call in calls]
            if not sure and (
                any(passed) or any(isinstance(a, ast.Starred) for c in calls for a in c.args)
            ):
                continue
            # A recursive call that only hands a parameter on does not use it.
            inner = [c for c in calls if any(c is n for n in ast.walk(function))]
            handed = sum(getattr(_passed(c, index, name), "id", "") == name for c in inner)
            value = _agreed(calls, index, name, default)
            unused = sources.loads(function.body)[name] == handed
            if sources.stores(function.body)[name] or not (value or unused):
                continue
            if value or all(not given or _has_no_effect(given) for given in passed):
                _withdraw(calls, index, name)
                drop_parameters(function, [name])
                if value:
                    Folder().function(function, {name: value})
                changed = True
                break  # folding has made new nodes of the calls inside it
    return changed


def _settle_fields(definitions: Definitions) -> bool:
    """A dataclass's fields that nothing reads, or that always hold the same."""
    for kind in _classes(definitions):
        calls = _calls(definitions, kind.name)
        fields = [member for member in kind.body if isinstance(member, ast.AnnAssign)]
        if not (calls and fields):
            continue
        read, written = _attributes(definitions, ast.Load), _attributes(definitions, ast.Store)
        for call in _nodes(definitions, ast.Call):
            if _name(getattr(call.func, "id", "")) == "replace":
                written.update(keyword.arg for keyword in call.keywords)
        for index, field in enumerate(fields):
            name = field.target.id  # type: ignore[union-attr]
            own = [n for n in ast.walk(kind) if _is_own(n, name) and isinstance(n.ctx, ast.Load)]  # type: ignore[attr-defined]
            value = None if written[name] else _agreed(calls, index, name, field.value)
            # A tuple may be unpacked, so only what no caller gives it can go.
            is_tuple = not kind.decorator_list
            if is_tuple and (read[name] or any(_passed(c, index, name) for c in calls)):
                continue
            if read[name] and not (
                value and (own or not _is_read_elsewhere(definitions, kind, name))
            ):
                continue
            if value:
                _rewrite(kind, lambda n, v=value, o=own: copy.deepcopy(v) if n in o else None)  # type: ignore[misc]
            if not read[name] or not _is_read_elsewhere(definitions, kind, name):
                kind.body.remove(field)
                _withdraw(calls, index, name)
                _drop_writes(definitions, name)
            return True
    return False


def _is_own(node: ast.AST, name: str) -> bool:
    owner = getattr(node, "value", None)
    return getattr(node, "attr", "") == name and getattr(owner, "id", "") == "self"


def _is_read_elsewhere(definitions: Definitions, kind: ast.ClassDef, name: str) -> bool:
    """Tensors have a `dtype` and a `device` too, which only the class itself reads of its own."""
    if name in ("dtype", "device"):
        return any(
            node.attr == name and getattr(node.value, "attr", "") == "data"
            for node in _nodes(definitions, ast.Attribute)
        )
    nodes = (n for n in _nodes(definitions, ast.Attribute) if isinstance(n.ctx, ast.Load))
    return any(node.attr == name and not _is_own(node, name) for node in nodes)


def _drop_writes(definitions: Definitions, name: str) -> None:
    def change(node: Any) -> Any:
        if isinstance(node, ast.Call) and _name(getattr(node.func, "id", "")) == "replace":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != name]
        if not isinstance(node, ast.Assign):
            return None
        target, value = node.targets[0], Folder().visit(node.value)
        if isinstance(target, ast.Tuple) and name in [getattr(t, "attr", "") for t in target.elts]:
            index = [getattr(t, "attr", "") for t in target.elts].index(name)
            parts = value.elts if isinstance(value, ast.Tuple) else [*map(Known, value.value)]
            del target.elts[index], parts[index]
            node.value = ast.Tuple(parts, ast.Load())
        return ast.Pass() if getattr(target, "attr", "") == name else None

    for definition in definitions.values():
        _rewrite(definition, change)


def _arguments(function: ast.FunctionDef, call: ast.Call, first: int = 0) -> Any:
    """Each parameter's value in a call, or None if that takes more than names to say."""
    args = function.args
    if args.vararg or args.kwarg or args.kwonlyargs or function.decorator_list:
        return None
    names = [arg.arg for arg in args.args[first:]]
    defaults = dict(zip(reversed(names), reversed(args.defaults), strict=False))
    return {name: _passed(call, i, name) or defaults[name] for i, name in enumerate(names)}


def _expression(function: ast.FunctionDef, values: dict[str, ast.expr] | None) -> Any:
    """The function's one expression with the values put in, if that changes no meaning."""
    match function.body:
        case [ast.Return(ast.expr() as body) | ast.Expr(ast.Call() as body)] if values is not None:
            read = sources.loads(body)
            inner = {n.id for n in ast.walk(body) if isinstance(n, ast.Name)} - {*values}
            inner |= {n.arg for n in ast.walk(body) if isinstance(n, ast.arg)}
            captured = {n for n in inner if "@" not in n} & {*sources.loads([*values.values()])}
            delayed = any(
                isinstance(n, (ast.Lambda, *sources.COMPREHENSIONS)) for n in ast.walk(body)
            )
            if not captured - {"self"} and all(
                _has_no_effect(value) or (read[name] == 1 and not delayed)
                for name, value in values.items()
            ):
                return _substituted(copy.deepcopy(body), values)
    return None


def _size(node: Any) -> int:
    def plain(part: Any) -> Any:
        if isinstance(part, Known):
            return ast.Name(part.label or repr(part.value), ast.Load())
        return ast.Name(_name(part.id), part.ctx) if isinstance(part, ast.Name) else None

    return len(ast.unparse(_rewrite(copy.deepcopy(node), plain)))


def _replace(definitions: Definitions, old: Any, new: Any) -> None:
    for definition in definitions.values():
        _rewrite(definition, lambda node: new if node is old else None)


def _inline_methods(definitions: Definitions) -> bool:
    """Short methods that only their own class calls. A subclass could override one."""
    names = Counter(m.name for c in _classes(definitions) for m in c.body if hasattr(m, "args"))
    read = _attributes(definitions, ast.Load)
    for kind in _classes(definitions):
        for method in [m for m in kind.body if isinstance(m, ast.FunctionDef)]:
            calls = [
                c
                for c in ast.walk(kind)
                if isinstance(c, ast.Call) and _is_own(c.func, method.name)
            ]
            if calls and len(calls) == read[method.name] and names[method.name] == 1:
                made = [_expression(method, _arguments(method, call, 1)) for call in calls]
                if all(made) and max(map(_size, made)) < (40 if calls[1:] else 70):
                    for call, expression in zip(calls, made, strict=True):
                        _replace(definitions, call, expression)
                    return True
    return False


def _inline_functions(definitions: Definitions, landmarks: tuple[str, ...]) -> bool:
    changed = False
    for key, function in list(definitions.items()):
        if not isinstance(function, ast.FunctionDef) or sources.loads(function)[key]:
            continue
        if _name(key) == "function" and (made := _as_lambda(function)):
            for definition in definitions.values():
                _rewrite(definition, lambda n, k=key, m=made: _lambda_for(n, k, m))  # type: ignore[misc]
        calls = _calls(definitions, key)
        if not calls or _name(key) in landmarks:
            continue
        expressions = [_expression(function, _arguments(function, call)) for call in calls]
        limit = _WIDEST - 50 if len(calls) == 1 or _name(key) == "function" else 45
        if all(expressions) and max(map(_size, expressions)) < limit:
            _replace(definitions, calls[0], expressions[0])
            changed = True
        elif len(calls) == 1:
            changed |= _splice(definitions, function, calls[0])
        if changed:
            return True
    return False


def _as_lambda(function: ast.FunctionDef) -> ast.Lambda | None:
    match function.body:
        case [ast.Return(ast.expr() as body)]:
            return ast.Lambda(function.args, body)
    return None


def _lambda_for(node: Any, key: str, made: ast.Lambda) -> Any:
    """Where a lambda is handed on and not called, it is a lambda again."""
    for field, value in ast.iter_fields(node):
        if field != "func" and getattr(value, "id", None) == key:
            setattr(node, field, copy.deepcopy(made))
        elif isinstance(value, list):
            value[:] = [copy.deepcopy(made) if getattr(v, "id", 0) == key else v for v in value]


def _splice(definitions: Definitions, function: ast.FunctionDef, call: ast.Call) -> bool:
    """Put a function's statements in place of the statement that is its only call."""
    values = _arguments(function, call)
    *body, last = function.body
    exits = [s for block in _blocks(function) for s in block if isinstance(s, ast.Return)]
    yields = any(isinstance(n, ast.Yield | ast.YieldFrom | ast.Global) for n in ast.walk(function))
    if values is None or yields or exits not in ([], [last]):
        return False
    for caller in _nodes(definitions, ast.FunctionDef):
        for block in _blocks(caller):
            for index, statement in enumerate(block):
                if getattr(statement, "value", None) is not call:
                    continue
                if not (exits or isinstance(statement, ast.Expr)):
                    return False
                bound = sources.stores(function.body)
                given = {n: v for n, v in values.items() if not bound[n] and _is_plain(v)}
                taken = {*sources.loads(caller), *sources.stores(caller.body)}
                mine = {*bound, *values} - {*given}
                inner = {
                    n.arg for s in function.body for n in ast.walk(s) if isinstance(n, ast.arg)
                }
                inner |= {n.id for n in ast.walk(function) if isinstance(n, ast.Name)} - {*values}
                caught = {n for n in inner if "@" not in n} & {*sources.loads([*given.values()])}
                # A parameter that is rebound may share the name of what the call is assigned to.
                target = getattr(getattr(statement, "targets", [None])[0], "id", None)
                shared = {target} if getattr(values.get(target), "id", 0) == target else set()
                if mine & taken - shared or caught:
                    return False
                setup = [
                    ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)
                    for name, value in values.items()
                    if name not in given
                ]
                if exits:
                    statement.value = _substituted(last, given).value  # type: ignore[attr-defined]
                ending = statement if exits else _substituted(last, given)
                block[index : index + 1] = [*setup, *(_substituted(s, given) for s in body), ending]
                return True
    return False


def _is_plain(node: ast.expr) -> bool:
    if isinstance(node, Known):
        return is_literal(node.value)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_plain(node.value))
