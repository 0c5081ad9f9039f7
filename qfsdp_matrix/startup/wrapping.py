"""Wraps a function of a library that may not have been imported yet."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from .after_import import after_import

# It gets the function that it wraps, and then that one's arguments.
Wrapper = Callable[..., Any]

_chains: dict[tuple[str, str], list[Wrapper]] = {}


def wrap(
    module: str,
    target: str,
    wrapper: Wrapper,
    outermost: bool = False,
    if_missing: Callable[[], None] = lambda: None,
) -> None:
    """`target` is a function of `module`, or `Class.method`."""
    is_new = (module, target) not in _chains
    chain = _chains.setdefault((module, target), [])
    chain.insert(len(chain) if outermost else 0, wrapper)
    if is_new:
        after_import(module, functools.partial(_replace, target, chain, if_missing))


def _replace(
    target: str, chain: list[Wrapper], if_missing: Callable[[], None], module: ModuleType
) -> None:
    class_name, _, name = target.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, name, None)
    if original is None:
        return if_missing()

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = original
        for wrapper in chain:
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)

    if class_name:
        setattr(owner, name, wrapped)
    else:
        _rebind(original, wrapped)


def _rebind(original: object, wrapped: object) -> None:
    """In its own module, and in each that has imported it by name already."""
    # Not `vars`, which would have a lazy module import itself.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    tables = [ModuleType.__getattribute__(module, "__dict__") for module in modules]
    # In a process that multiprocessing has spawned, the script's functions have other globals.
    script = getattr(sys.modules.get("__mp_main__"), "__dict__", {}).values()
    tables += [each.__globals__ for each in script if type(each) is FunctionType]
    for names in tables:
        names.update({name: wrapped for name, value in names.copy().items() if value is original})
