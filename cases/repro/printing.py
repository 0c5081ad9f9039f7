"""Makes one readable file of the copied code."""

import ast
import builtins
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from . import sources
from .folding import Known
from .specializing import Program

# Each section, and the modules whose code it holds, in an order in which they can be defined.
_SECTIONS = {
    "The model and its inputs": ("models", "lora", "data", "dropout"),
    "The library's calls": ("adapter", "qfsdp_adapters", "library", "libraries"),
    "Building, sharding and running": (
        *("torch_private", "drivers", "subjects", "setups", "tensor_parallel", "scenarios"),
        *("qfsdp_cases.stacks", "sharding", "building"),
    ),
    "The comparison": ("verdict", "qfsdp_cases.kit"),
    "The ranks": ("launcher",),
}


# Before torch is imported. The ranks stay on this machine, with one thread each.
_ENVIRONMENT = (
    "os.environ.update(GLOO_SOCKET_IFNAME='lo', NCCL_SOCKET_IFNAME='lo', OMP_NUM_THREADS='1',"
    " HF_HUB_OFFLINE='1')"
)
_MOST_LINES = 250


def _place(key: str) -> tuple[int, int]:
    module = key.partition("@")[2].partition("#")[0]
    for fits in (lambda m: module.endswith(f".{m}"), module.startswith):
        for section, modules in enumerate(_SECTIONS.values()):
            for position, name in enumerate(modules):
                if fits(name):
                    return section, position
    raise KeyError(key)


def _callees_first(definitions: dict[str, Any], root: str) -> list[str]:
    order: dict[str, None] = {}
    seen: set[str] = set()

    def visit(key: str) -> None:
        if key in definitions and key not in seen:
            seen.add(key)
            for name in sources.loads(definitions[key]):
                visit(name)
            order[key] = None

    visit(root)
    return [*order, *(key for key in definitions if key not in order)]


def _names(definitions: dict[str, Any], reserved: set[str]) -> dict[str, str]:
    """Each key's own name, unless another has it or a variable would hide it."""
    hidden_by: dict[str, set[str]] = defaultdict(set)
    for node in definitions.values():
        nodes = list(ast.walk(node))
        local = {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
        local |= {n.arg for n in nodes if isinstance(n, ast.arg)}
        if isinstance(node, ast.FunctionDef):
            local |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        for key in sources.loads(node):
            hidden_by[key] |= local
    names: dict[str, str] = {}
    for key in sorted(definitions, key=lambda k: not _is_import(definitions[k])):
        name, _, origin = key.partition("@")
        if isinstance(definitions[key], ast.Import) and not definitions[key].names[0].asname:
            names[key] = name  # `import a.b` cannot bind another name
            continue
        taken = {*names.values(), *hidden_by[key], *dir(builtins), *reserved}
        module = origin.partition("#")[0].partition(":")[0].rpartition(".")[2]
        bare = name if _is_import(definitions[key]) else name.lstrip("_")
        choices = (bare, f"get_{bare}", f"{module}_{bare}", *(f"{bare}_{n}" for n in range(2, 99)))
        names[key] = next(choice for choice in choices if choice not in taken)
    return names


def _is_import(node: Any) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _imports(
    statements: dict[str, Any], names: dict[str, str], used: set[str]
) -> dict[str, list[str]]:
    """The lines that import from each package."""
    plain, members = defaultdict(set), defaultdict(set)
    renamed = {a.name for node in statements.values() for a in node.names if a.asname}
    for key, node in statements.items():
        for alias in node.names:
            natural = alias.name.partition(".")[0] if isinstance(node, ast.Import) else alias.name
            if isinstance(node, ast.Import) and not alias.asname and alias.name in renamed - used:
                continue
            text = alias.name if names[key] == natural else f"{alias.name} as {names[key]}"
            if isinstance(node, ast.Import):
                plain[natural].add(text)
            else:
                members[node.module].add(text)
    lines: dict[str, list[str]] = defaultdict(list)
    standard = sorted(t for top in plain if top in sys.stdlib_module_names for t in plain[top])
    lines["sys"] += [f"import {', '.join(standard)}"] * bool(standard)
    for top in sorted(plain.keys() - sys.stdlib_module_names):
        lines[top].append(f"import {', '.join(sorted(plain[top]))}")
    for module in sorted(members):
        top = module.partition(".")[0]
        line = f"from {module} import {', '.join(sorted(members[module]))}"
        lines["sys" if top in sys.stdlib_module_names else top].append(line)
    return lines


@dataclass(frozen=True)
class Listing:
    """A program's definitions, under the names that they are printed with."""

    definitions: dict[str, Any]
    names: dict[str, str]
    imports: dict[str, list[str]]
    """The lines that import from each package. `sys` stands for the standard library."""
    constants: list[str]

    def code(self, node: Any) -> str:
        names = self.names
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                part.id = names.get(part.id, part.id.partition("@")[0])
            elif isinstance(part, ast.FunctionDef | ast.ClassDef):
                part.name, part.body = names.get(part.name, part.name), part.body or [ast.Pass()]
        return ast.unparse(ast.fix_missing_locations(node)).replace("\n\n", "\n")

    def up_to(self, root: str) -> list[str]:
        """The keys of all but the imports, each after those that it uses."""
        keys = _callees_first(self.definitions, root)
        return [key for key in keys if not _is_import(self.definitions[key])]


def listing(program: Program, reserved: set[str]) -> Listing:
    constants: dict[str, Any] = {}

    class Spelling(ast.NodeTransformer):
        def visit_Known(self, known: Known) -> ast.expr:
            if known.label and known.label not in reserved:
                constants[known.label] = known.value
                return ast.Name(known.label, ast.Load())
            return program.spell(known.value)

    definitions = program.definitions
    for node in list(definitions.values()):
        Spelling().visit(node)
    names = _names(definitions, reserved | {*constants})
    used = {name.partition("@")[0] for name in sources.loads([*definitions.values()])}
    imports = _imports({k: n for k, n in definitions.items() if _is_import(n)}, names, used)
    line = f"{', '.join(constants)} = {', '.join(map(repr, constants.values()))}"
    return Listing(definitions, names, imports, [line] * bool(constants))


def text(program: Program, main: str, docstring: str, verbatim: str, cannot_tell: int) -> str:
    """`verbatim` is an outside adapter's code, which goes in as it is."""
    made = listing(program, {*sources.stores(ast.parse(verbatim).body)})
    imports = dict(made.imports)
    lines = [f'"""{docstring}"""', *imports.pop("sys"), _ENVIRONMENT, *imports.pop("torch")]
    if libraries := [line for top in imports for line in imports[top]]:
        lines += ["try:", *(f"    {line}" for line in libraries), "except Exception as error:"]
        lines += [f"    sys.exit(print(f'cannot tell: {{error!r}}') or {cannot_tell})"]
    lines += made.constants
    keys = sorted(made.up_to(main), key=_place)
    for section, title in enumerate(_SECTIONS):
        parts = [made.code(made.definitions[key]) for key in keys if _place(key)[0] == section]
        parts += [verbatim] * (section == 1 and bool(verbatim))
        if parts:
            lines += ["", f"# {title}", "\n\n".join(parts)]
    lines += ["", "if __name__ == '__main__':", f"    sys.exit({made.names[main]}())", ""]
    roomy = "\n".join(lines)
    close = re.sub(r"\n\n(?=def |class |@)", "\n", roomy)
    closer = re.sub(r"(?m)^( +)(\w.{0,70}:)\n\1    (.{1,70}[^:])$(?!\n\1 )", r"\1\2 \3", close)
    # Room is given up only where that gets a script under the limit.
    layouts = [roomy] if verbatim else [roomy, close, closer]
    return next((each for each in layouts if each.count("\n") < _MOST_LINES), roomy)
