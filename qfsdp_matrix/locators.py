"""Locators: `FILE.py:NAME` or `module:NAME`, by which any process can load an object."""

import hashlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from qfsdp_matrix.errors import UsageError, unknown


def file_of(locator: str) -> Path | None:
    """The file in `FILE.py:NAME`, or None for `module:NAME`."""
    file = locator.rpartition(":")[0]
    return Path(file).expanduser().resolve() if file.endswith(".py") else None


def absolute(locator: str) -> str:
    file = file_of(locator)
    return f"{file}:{locator.rpartition(':')[2]}" if file else locator


def public_name(locator: str) -> str:
    """`FILE.py:NAME` without the folders, which may hold a user's name."""
    file = file_of(locator)
    return f"{file.name}:{locator.rpartition(':')[2]}" if file else locator


def load(locator: str) -> Any:
    """The object that `FILE.py:NAME` or `module:NAME` names."""
    path, name = file_of(locator), locator.rpartition(":")[2]
    if ":" not in locator:
        raise UsageError(f"{locator!r} is not of the form FILE.py:NAME")
    if path is None:
        return pkgutil.resolve_name(locator)
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    # Not the file's own name: an adapter for `mine` is often saved as mine.py.
    module_name = "qfsdp_file_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    names = vars(sys.modules[module_name])
    if name not in names:
        raise unknown(f"name in {path.name}", name, (n for n in names if not n.startswith("_")))
    return names[name]
