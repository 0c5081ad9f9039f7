"""Prints the functions that cells run, with the imports and constants that they use."""

import dataclasses
import enum
import inspect
import json
import symtable
import sys
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.distributed import fsdp

from qfsdp_matrix import shardable

_PRINTED = ("qfsdp_cases", "qfsdp_adapters")
_HOMES = {"fsdp": fsdp, "shardable": shardable, "torch.optim": torch.optim}
_WIDEST_CALL = 84
source_of = cache(inspect.getsource)


def indent(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def spelled(name: str, arguments: list[str]) -> str:
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= _WIDEST_CALL and "\n" not in line:
        return line
    return "\n".join([f"{name}(", *indent([f"{each}," for each in arguments]), ")"])


@cache
def global_names(code: str) -> list[str]:
    """Those that the code reads, and does not bind itself."""

    def read_in(scope: symtable.SymbolTable) -> Iterator[str]:
        yield from (each.get_name() for each in scope.get_symbols() if each.is_global())
        for child in scope.get_children():
            yield from read_in(child)

    top = symtable.symtable(code, "printed", "exec")
    bound = {each.get_name() for each in top.get_symbols() if each.is_local()}
    return [name for name in dict.fromkeys(read_in(top)) if name not in bound]


class Printer:
    def __init__(self) -> None:
        self.imports: set[tuple[str, str]] = set()
        """A module, and what is taken from it, if anything."""
        self._constants: dict[str, str] = {}
        self.definitions: list[str] = []
        self._bound: dict[str, Any] = {}

    def call(self, function: Any, *arguments: str) -> str:
        """The arguments are code. A `partial` adds its own."""
        function, given = inspect.unwrap(function), {}
        if isinstance(function, partial):
            arguments = (*map(self.value, function.args), *arguments)
            function, given = function.func, function.keywords
        keywords = [f"{name}={self.value(value)}" for name, value in given.items()]
        return spelled(self.value(function), [*arguments, *keywords])

    def value(self, value: Any) -> str:
        if isinstance(value, str):
            return json.dumps(value)
        if isinstance(value, enum.Enum):
            return f"{self.value(type(value))}.{value.name}"
        if callable(value):
            name: str = value.__name__
            home = next((n for n in _HOMES if getattr(_HOMES[n], name, None) is value), None)
            self.take(_HOMES if home else {name: value}, home or name)
            return f"{home}.{name}" if home else name
        if dataclasses.is_dataclass(value):
            kind: Any = type(value)
            usual = vars(kind())
            changed = {name: v for name, v in vars(value).items() if v != usual[name]}
            return self.call(partial(kind, **changed))
        return repr(value)

    def take(self, namespace: Mapping[str, Any], code: str) -> None:
        """Add what the code uses of the namespace."""
        for name in filter(namespace.__contains__, global_names(code)):
            if name not in self._bound:
                self._bound[name] = namespace[name]
                self._add(name, namespace[name])
            elif self._bound[name] != namespace[name]:
                raise ValueError(f"a script needs two things that are named `{name}`: rename one")

    def _add(self, name: str, value: Any) -> None:
        if inspect.ismodule(value):
            package, _, last = value.__name__.rpartition(".")
            taken = last if last == name else f"{last} as {name}"
            self.imports.add((package, taken) if package else (name, ""))
        elif not callable(value):
            self._constants[name] = self.value(value)
        elif value.__module__.startswith(_PRINTED):
            self.take(vars(sys.modules[value.__module__]), source_of(value))
            self.definitions.append(source_of(value).rstrip())
        else:
            parts = value.__module__.split(".")
            homes = (".".join(parts[: end + 1]) for end in range(len(parts)))
            public = next(h for h in homes if vars(sys.modules[h]).get(name) is value)
            self.imports.add((public, name))

    def constant_line(self) -> str:
        names, values = ", ".join(self._constants), ", ".join(self._constants.values())
        return f"{names} = {values}\n" if names else ""

    def import_lines(self) -> str:
        """The standard library's, and then the others'."""
        groups: dict[bool, list[str]] = {True: [], False: []}
        for is_from, module in sorted({(bool(name), module) for module, name in self.imports}):
            names = ", ".join(sorted(name for m, name in self.imports if m == module and name))
            line = f"from {module} import {names}" if is_from else f"import {module}"
            groups[module.partition(".")[0] in sys.stdlib_module_names].append(line)
        return "\n\n".join("\n".join(lines) for lines in groups.values() if lines)
