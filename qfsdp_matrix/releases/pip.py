"""Asks pip, so that the user's indexes, credentials and constraints hold."""

import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import children

_NOT_FETCHED = re.compile(r"Could not fetch URL (\S+): (.*?)(?: - skipping)?$", re.MULTILINE)
_CONFLICT = re.compile(r"The conflict is caused by:\n((?: +\S.*\n)+)")
_ERROR = re.compile(r"^\s*(?:ERROR:|×) (.*)", re.MULTILINE)  # noqa: RUF001


class NotInstalled(Exception):
    """pip could not install something. The message is its reason, in one line."""

    def __init__(self, log: str) -> None:
        self.log = log
        if conflict := _CONFLICT.search(log):
            reason = "; ".join(line.strip() for line in conflict[1].splitlines())
        else:
            reason = (_ERROR.findall(log) or log.strip().splitlines() or ["pip was killed"])[-1]
        super().__init__(reason)


class Listing(NamedTuple):
    versions: list[Version]
    """Those that fit this Python and platform, oldest first. Yanked ones are left out."""
    unreachable: str
    """An index that gave no answer, and why. Its releases are missing from `versions`."""


def _pip(
    *arguments: str | Path, variables: Mapping[str, str] = {}
) -> subprocess.CompletedProcess[str]:
    if not find_spec("pip"):
        raise UsageError("this environment has no pip; add it with `python -m ensurepip`")
    plain = "--no-input", "--no-color", "--disable-pip-version-check"
    return children.python("pip", *arguments, *plain, variables={"PIP_QUIET": "0", **variables})


def releases(name: str) -> Listing:
    # Only at this verbosity does pip tell an index that is down from one that lacks the package.
    done = _pip("index", "versions", "--pre", "-vv", name)
    line = re.search(r"^Available versions: (.*)", done.stdout, re.MULTILINE)
    if not line and "No matching distribution" not in done.stderr:
        raise UsageError(f"pip cannot list the releases of {name}: {NotInstalled(done.stderr)}")
    versions = set()
    for text in line[1].split(", ") if line else ():
        with suppress(InvalidVersion):
            versions.add(Version(Version(text).public))  # 2.13.0+cpu is a build of 2.13.0
    # An index on a file store answers 403 for a package that it lacks.
    lacks = ("404", "403") if versions else ("404",)
    down = [
        f"{url} ({why.partition(':')[0]})"
        for url, why in _NOT_FETCHED.findall(done.stdout)
        if not why.startswith(lacks)
    ]
    return Listing(sorted(versions), ", ".join(dict.fromkeys(down)))


def _install(arguments: Sequence[str | Path], scratch: Path, variables: Mapping[str, str]) -> None:
    # Downloads and builds go to the caller's folder, which is removed even if pip is killed.
    variables = {"TMPDIR": str(scratch), **variables}
    done = _pip("install", "--no-user", *arguments, variables=variables)
    if done.returncode:
        raise NotInstalled(done.stdout + done.stderr)


def missing(
    arguments: Sequence[str | Path], scratch: Path, variables: Mapping[str, str]
) -> list[str]:
    """An exact requirement for all that `pip install` would add to this environment or replace.

    A URL or a folder among the arguments is left out, since pip's report hides its password.
    """
    report = scratch / "report.json"
    _install(["--dry-run", "--report", report, *arguments], scratch, variables)
    items = json.loads(report.read_bytes())["install"]
    return sorted(_exact(item) for item in items if not (item["is_direct"] and item["requested"]))


def _exact(item: dict[str, Any]) -> str:
    name, origin = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if folder := origin.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return f"{name} @ {url}"


def install(
    arguments: Sequence[str], target: Path, scratch: Path, variables: Mapping[str, str]
) -> None:
    """Just these. With --target pip ignores the environment, and would fetch torch again."""
    _install(["--no-deps", "--target", target, *arguments], scratch, variables)
