"""Acts on a module when it is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    """Call `action(module)` now, or as soon as that module has been imported."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action
        self._is_searching = self._is_done = False

    def find_spec(self, name: str, *rest: Any) -> Any:
        if name != self._name or self._is_searching or self._is_done:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            self._act_after(spec.loader)
        return spec

    def _act_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            # Taking this finder off the list could make another thread's import skip one.
            if module.__name__ == self._name and not self._is_done:
                self._is_done = True
                self._action(module)

        loader.exec_module = exec_module
