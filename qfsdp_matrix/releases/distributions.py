"""What pip calls a package and a revision. noxfile.py imports this where only nox is installed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from qfsdp_matrix.errors import UsageError


@dataclass(frozen=True)
class Distribution:
    name: str
    undeclared: Sequence[str] = ()
    """What some of its releases import without declaring it."""
    builds_with_torch: bool = False
    """A build from source imports torch, which an isolated build does not have."""
    build_variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Revision:
    distribution: Distribution
    requirement: str
    """What pip takes for it."""
    version: Version | None = None
    """None for a git URL or a checkout, whose content may change."""
    checkout: Path | None = None


BACKENDS = {
    "torchao": Distribution("torchao", builds_with_torch=True),
    "bitsandbytes": Distribution("bitsandbytes"),
    "modelopt": Distribution("nvidia-modelopt", undeclared=["requests", "huggingface_hub"]),
    "quanto": Distribution("optimum-quanto"),
    # Otherwise its setup.py installs a CUDA extension with whichever `python` is on the PATH.
    "hqq": Distribution("hqq", build_variables={"DISABLE_CUDA": "1"}),
}


def named(package: str) -> Distribution:
    """The distribution that a backend's name, or its own, stands for."""
    try:
        name = canonicalize_name(package, validate=True)
    except InvalidName:
        raise UsageError(f"{package!r} is not a package's name; give the name alone") from None
    known = (found for backend, found in BACKENDS.items() if name in (backend, found.name))
    return next(known, Distribution(package))


def release(distribution: Distribution, version: Version) -> Revision:
    return Revision(distribution, f"{distribution.name}=={version}", version)


def revision(package: str, text: str, start: str = ".") -> Revision:
    """A version, a git URL, or a checkout whose path begins at `start`."""
    distribution = named(package)
    if "://" in text:
        return Revision(distribution, f"{distribution.name} @ git+{text.removeprefix('git+')}")
    if (checkout := Path(start, os.path.expanduser(text)).resolve()).is_dir():
        return Revision(distribution, str(checkout), checkout=checkout)
    try:
        return release(distribution, Version(text))
    except InvalidVersion:
        raise UsageError(f"{text!r} is not a version, a git URL or a folder") from None
