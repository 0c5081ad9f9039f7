"""Prints the functions that cells run, with the imports and constants that they use."""

import ast
import builtins
import enum
import inspect
import json
import symtable
import sys
import textwrap
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import accumulate
from typing import Any

source_of = cache(inspect.getsource)


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith(("qfsdp_cases", "qfsdp_adapters"))


def indent(*lines: str) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def spelled(name: str, arguments: list[str]) -> str:
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= 90 and "\n" not in line:
        return line
    return "\n".join([f"{name}(", *indent(*(f"{each}," for each in arguments)), ")"])


@cache
def global_names(code: str) -> list[str]:
    """Those that the code reads, and does not bind itself."""
    scopes = [symtable.symtable(code, "printed", "exec")]
    bound = {each.get_name() for each in scopes[0].get_symbols() if each.is_local()}
    for scope in scopes:  # it grows
        scopes += scope.get_children()
    read = (each.get_name() for s in scopes for each in s.get_symbols() if each.is_global())
    return [name for name in read if name not in bound and name not in vars(builtins)]


def _import(name: str, value: Any) -> tuple[str, str]:
    """A module, and what is taken from it, if anything."""
    if callable(value):
        homes = accumulate(value.__module__.split("."), "{}.{}".format)
        return next(home for home in homes if vars(sys.modules[home]).get(name) is value), name
    package, _, last = getattr(value, "__name__", name).rpartition(".")
    return (package, last if last == name else f"{last} as {name}") if package else (name, "")


class Printer:
    def __init__(self, **names: Any) -> None:
        self.names = names
        self.sources: dict[str, str] = {}

    def call(self, function: Any, *arguments: str) -> str:
        """The arguments are code. A `partial` adds its own."""
        first = map(self.value, getattr(function, "args", ()))
        last = [f"{k}={self.value(v)}" for k, v in getattr(function, "keywords", {}).items()]
        return spelled(self.value(getattr(function, "func", function)), [*first, *arguments, *last])

    def value(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{self.value(type(value))}.{value.name}"
        if callable(value):
            self.take({value.__name__: value}, value.__name__)
            return str(value.__name__)
        return json.dumps(value) if isinstance(value, str | list) else repr(value)

    def body(self, function: Any) -> str:
        self.take(vars(inspect.getmodule(function)), source := source_of(function))
        first = ast.parse(source).body[0].body[0]  # type: ignore[attr-defined]
        return textwrap.dedent("\n".join(source.splitlines()[first.lineno - 1 :]))

    def define(self, signature: str, *lines: str) -> None:
        """A function that exists only in print, and only where it is called."""
        self.sources[signature.split("(")[0]] = "\n".join([f"def {signature}:", *indent(*lines)])

    def take(self, namespace: Mapping[str, Any], code: str) -> None:
        """Note what the code's names stand for. One that stands for nothing is a module's."""
        for name in filter(namespace.__contains__, global_names(code)):
            if self.names.setdefault(name, namespace[name]) != namespace[name]:
                raise ValueError(f"a script needs two things that are named `{name}`: rename one")

    def used(self, code: str) -> Iterator[str]:
        """Each name comes after those that its definition uses."""
        for name in global_names(code):
            if is_ours(value := self.names.get(name)):
                self.sources[name] = source_of(value).rstrip()
                self.take(vars(inspect.getmodule(value)), self.sources[name])
            yield from (*self.used(self.sources.get(name, "")), name)

    def program(self, code: str, given: Collection[str]) -> str:
        """The code, after all that it uses and is not `given`."""
        used = [name for name in dict.fromkeys(self.used(code)) if name not in given]
        constants = [n for n in used if isinstance(self.names.get(n), int | float | tuple | list)]
        others = {*used} - {*constants} - self.sources.keys()
        imports = sorted(_import(name, self.names.get(name)) for name in others)
        head = [f"import {module}" for module, taken in imports if not taken]
        for home in dict.fromkeys(module for module, taken in imports if taken):
            names = [taken for module, taken in imports if module == home and taken]
            head.append(f"from {home} import {', '.join(names)}")
        if constants:
            values = ", ".join(self.value(self.names[name]) for name in constants)
            head += ["", f"{', '.join(constants)} = {values}"]
        definitions = [self.sources[name] for name in used if name in self.sources]
        return "\n\n\n".join(["\n".join(head), *definitions, code])
