"""Installs revisions into folders that go in front of the environment's own packages.

A folder is named after its exact content, and takes that name only when it is whole. What a
request needs depends on the environment, so that answer is kept apart: after a change to the
environment pip is asked again, and the same content is not installed twice.
"""

import hashlib
import json
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import pip
from qfsdp_matrix.releases.distributions import Revision

_INTERPRETER = sys.implementation.cache_tag, sysconfig.get_platform()
_SCRATCH = "qfsdp-"
_ABANDONED_SECONDS = 24 * 3600


class Cache:
    def __init__(self, folder: Path | None = None, say: Callable[[str], None] = print) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME", ""))
        default = (home if home.is_absolute() else Path("~/.cache")) / "qfsdp-matrix" / "releases"
        self._folder, self._say = (folder or default).expanduser().resolve(), say
        if os.pathsep in str(self._folder):
            raise UsageError(
                f"PYTHONPATH cannot hold {self._folder}, because of its {os.pathsep!r};"
                " give another folder with --cache"
            )

    @contextmanager
    def packages(self, revisions: Sequence[Revision]) -> Iterator[Path | None]:
        """A folder with these revisions and what they need; None if the environment has it all.

        It raises `pip.NotInstalled`. A folder with a git URL or a checkout lasts for the block.
        """
        sources = [r for r in revisions if r.version is None]
        variables = {k: v for r in revisions for k, v in r.distribution.build_variables.items()}
        unisolated = any(r.distribution.builds_with_torch for r in sources)
        flags = ["--no-build-isolation"] if unisolated else []
        with self._scratch() as scratch:
            request = [r.requirement for r in revisions]
            request += [name for r in revisions for name in r.distribution.undeclared]
            answer = self._folder / "needs" / f"{_digest(request, _environment())}.json"
            exact = None if sources else _recalled(answer)
            if exact is None:
                exact = _needs(revisions, [*flags, *request], scratch, variables)
                if not sources:
                    answer.parent.mkdir(exist_ok=True)
                    (scratch / answer.name).write_text(json.dumps(exact))
                    (scratch / answer.name).replace(answer)
            if not (exact or sources):
                yield None
                return
            fresh = scratch / "site-packages"
            label = "_".join(f"{r.distribution.name}-{r.version}" for r in revisions)[:100]
            kept = fresh if sources else self._folder / f"{label}-{_digest(exact)}"
            if not kept.is_dir():
                names = [f"{r.distribution.name} from source" for r in sources]
                self._say(f"installing {', '.join([*names, *exact])}")
                wanted = [*flags, *(r.requirement for r in sources), *exact]
                pip.install(wanted, fresh, scratch, variables)
                try:
                    fresh.rename(kept)
                except OSError:
                    if not kept.is_dir():  # or another search has just installed the same
                        raise
            yield kept

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """On the cache's own file system, so that a rename moves an install all at once."""
        partial = self._folder / "partial"
        try:
            partial.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory("", _SCRATCH, partial, ignore_cleanup_errors=True)
        except OSError as error:
            raise UsageError(
                f"cannot write to the cache {self._folder}: {error.strerror}."
                " Give another folder with --cache, or set XDG_CACHE_HOME"
            ) from None
        with scratch as name:
            for left in partial.glob(f"{_SCRATCH}*"):
                with suppress(OSError):
                    if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                        shutil.rmtree(left)
            yield Path(name)


def _needs(
    revisions: Sequence[Revision], request: list[str], scratch: Path, variables: dict[str, str]
) -> list[str]:
    """The exact releases that must go in front of the environment for this request."""
    if any(r.distribution.name.lower() == "torch" and _origin(r) != "release" for r in revisions):
        # torch finds CUDA's libraries by a path from its own files, so they must lie beside it.
        return pip.missing(["--ignore-installed", *request], scratch, variables)
    # A release that wants another torch then fails to install, and no outcome has two causes.
    constraint = scratch / "constraints.txt"
    constraint.write_text(f"torch=={metadata.version('torch')}\n")
    exact = pip.missing(["--constraint", constraint.as_uri(), *request], scratch, variables)
    return exact + [r.requirement for r in revisions if _origin(r) == "checkout"]


def _origin(revision: Revision) -> str:
    """Whether the environment has this version as a "release", or as a "checkout", or neither.

    pip takes a checkout that has a release's number for that release.
    """
    found = next(iter(metadata.distributions(name=revision.distribution.name)), None)
    if not (found and revision.version and is_release(found.version, revision)):
        return ""
    url = json.loads(found.read_text("direct_url.json") or "{}")
    return "checkout" if "dir_info" in url or "vcs_info" in url else "release"


def is_release(version: str, revision: Revision) -> bool:
    """Whether an installed version, such as 2.13.0+cpu, is a build of this release."""
    return SpecifierSet(f"=={revision.version}").contains(version, prereleases=True)


def _environment() -> list[str]:
    return sorted(
        f"{found.name} {found.version} {found.read_text('direct_url.json')}"
        for found in metadata.distributions()
    )


def _recalled(answer: Path) -> list[str] | None:
    try:
        return list(json.loads(answer.read_bytes()))
    except (OSError, ValueError):
        return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((_INTERPRETER, parts)).encode()).hexdigest()[:16]
