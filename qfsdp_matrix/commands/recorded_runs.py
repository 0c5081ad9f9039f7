"""The runs that `explain` and `recommend` answer from."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Results

_RECORDED = Path(__file__).parent.with_name("recorded")


def load(given: list[Path] | None) -> list[Results]:
    """The first gives the answer, and the others tell where else it holds."""
    sweep = sorted(_RECORDED.glob("sweep/*.json"))
    others = [_RECORDED / f"{name}.json" for name in ("gpu", "avx512-bf16")]
    return [files.load(path) for path in given or [_RECORDED / "full.json", *sweep, *others]]


def against_installed(recorded: Mapping[str, str]) -> str:
    """What to say if this environment has other versions. Empty if it has not."""
    changes = []
    for name, version in recorded.items():
        here = next((each.version for each in metadata.distributions(name=name)), version)
        if _release(here) != _release(version):
            changes.append(f"{name} {here} (recorded: {version})")
    if not changes:
        return ""
    return (
        f"The installed versions differ from the recorded ones: {', '.join(changes)}."
        " `qfsdp-matrix run` tests yours."
    )


def _release(version: str) -> str:
    return version.split()[0].partition("+")[0] if version.strip() else ""
