"""Keeps folders, user names and host names out of text that will be published."""

import re
import socket
import sys
from contextlib import suppress
from functools import cache
from getpass import getuser
from pathlib import Path

# Accounts and hosts that identify nobody, and whose names are ordinary words in messages.
_GENERIC = {"root", "user", "runner", "test", "localhost", "torch", "pytorch"}
_FOLDERS = re.compile(r"(?<![\w.:/>)\]-])/(?:[^\s/'\"]+/)+")


def short_path(file: str) -> str:
    """A source file as `package/module.py`, or its bare name if it is in no package."""
    path = Path(file)
    roots = [Path(entry) for entry in sys.path if entry and path.is_relative_to(entry)]
    if roots and (path.parent / "__init__.py").exists():
        return str(path.relative_to(max(roots, key=lambda root: len(root.parts))))
    if "site-packages/" in file:
        return file.rpartition("site-packages/")[2]
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return str(path.relative_to(root))


@cache
def _private_words() -> re.Pattern[str]:
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getuser())
    words = sorted((re.escape(n) for n in names - _GENERIC if len(n) > 1), key=len, reverse=True)
    return re.compile(rf"\b(?:{'|'.join(words)})\b" if words else "$^")


def scrub(text: str) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)  # some libraries colour their messages
    text = re.sub(r'File "([^"\n]+)"', lambda match: f'File "{short_path(match[1])}"', text)
    if len(Path.home().parts) > 1:
        text = re.sub(rf"{re.escape(str(Path.home()))}\b", "/<home>/", text).replace(">//", ">/")
    text = _FOLDERS.sub(".../", text)
    text = _private_words().sub("<private>", text)
    return text.encode(errors="replace").decode()
