"""Keeps folders, credentials, addresses, users and hosts out of text that will be published."""

import re
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from getpass import getuser
from pathlib import Path

# Accounts and hosts that identify nobody, and whose names are ordinary words in messages.
_GENERIC = {"root", "user", "runner", "test", "localhost", "torch", "pytorch"}
_PUBLIC_SITES = (
    *("arxiv.org", "github.com", "github.io", "huggingface.co"),
    *("nvidia.com", "python.org", "pytorch.org", "readthedocs.io"),
)
_SOURCE_FILE = r"(?:py|pyx|c|cc|cpp|cu|cuh|h|hpp|rs)"
_HOSTS = re.compile(
    "|".join(
        [
            r"(?<![\w.=])(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(?:25[0-5]|2[0-4]\d|1?\d?\d)(?!\.?\w)",
            r"(?<=[^=]=)(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)",
            r"(?<![\w:.])(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}\b",
            r"(?<![\w:.])[0-9a-f]{4}(?::[0-9a-f]{1,4})*::[0-9a-f:]*(?:%\w+)?(?![\w:])",
            r"(?<![\w.-])(?!torch\.|self\.)(?:[\w-]+\.)+(?:internal|local|lan|corp|cluster)(?![\w(]|\.\w)",
            # A name with a port, as torch writes a peer: node7:29500 or (node7, 29500).
            rf"(?<![\w./-])(?![\w.-]*\.{_SOURCE_FILE}:)[a-z][\w.-]*(?=\]?:\d{{4,5}}\b)",
            r"(?<=\()[a-z][\w.-]*(?=, \d{5}\))",
        ]
    ),
    re.IGNORECASE,
)
_URL = re.compile(
    r"\b(?!file:)([a-z][a-z0-9+.-]{1,15}://)(?:[^\s/'\"]*@)?([^\s/'\"?#]*)([^\s'\"]*)"
)
# A folder's name may hold spaces, so a few words may come before its slash.
_FOLDERS = re.compile(
    r"(?:\bfile://[\w.-]*|(?<=\s-[A-Za-z])|(?<=^-[A-Za-z])|(?<=-isystem)|(?<![\w./>)\]-])(?<!:(?=//)))"
    r"/(?:[^\s/'\"]+(?: (?!-[A-Za-z])[^\s/'\":;,]+){0,3}/)+",
    re.MULTILINE,
)
_QUOTED_PATH = re.compile(r"(['\"])/(?:[^/'\"\n]+/)+([^/'\"\n]*)\1")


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


def without(names: Iterable[str], text: str) -> str:
    """The text with these hosts' or users' names taken out, long and short."""
    forms = {form for name in names for form in (name, name.partition(".")[0])} - _GENERIC
    words = sorted((re.escape(n) for n in forms if len(n) > 1 and not n.isdigit()), key=len)
    return re.sub(rf"\b(?:{'|'.join(words[::-1])})\b", "<private>", text) if words else text


def _own_names() -> list[str]:
    names = [socket.gethostname()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getuser())
    return names


def _url(match: re.Match[str]) -> str:
    """A link to documentation stays, without its credentials or its query."""
    scheme, host, rest = match.groups()
    if any(f".{host}".endswith(f".{site}") for site in _PUBLIC_SITES):
        return scheme + host + re.sub(r"\?.*|#.*=.*", "", rest)
    return f"{scheme}<private>"


def _quoted_path(match: re.Match[str]) -> str:
    quote, last = match.groups()
    return f"{quote}.../{last if '.' in last else ''}{quote}"


def scrub(text: str) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)  # some libraries colour their messages
    text = re.sub(r'File "([^"\n]+)"', lambda match: f'File "{short_path(match[1])}"', text)
    text = _QUOTED_PATH.sub(_quoted_path, _URL.sub(_url, text))
    if len(Path.home().parts) > 1:
        text = re.sub(rf"{re.escape(str(Path.home()))}\b", "/<home>/", text).replace(">//", ">/")
    text = without(_own_names(), _FOLDERS.sub(".../", text))
    return _HOSTS.sub("<private>", text).encode(errors="replace").decode()
