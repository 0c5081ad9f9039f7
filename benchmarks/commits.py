"""The time that this checkout takes, against an earlier commit's.

    python benchmarks/commits.py [--against COMMIT] [--part K/N] [--out FOLDER] [default] [full]

The two take turns on this machine, in this environment. `default` also sets the `quick` and `pr`
profiles against the earlier default. `full` is sampled by one part of a split. Exits 1 if a ratio
misses its target.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from qfsdp_matrix.results import files, ids

ROOT = Path(__file__).parent.parent
BACKENDS = ("torchao", "bitsandbytes", "modelopt")
PROGRAM = (sys.executable, "-m", "qfsdp_matrix")


def installed(commit: str, folder: Path) -> dict[str, str]:
    """The environment variables under which the program is that commit's."""
    archive, site = folder / "source.zip", folder / "site"
    subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, archive
    subprocess.run(pip, check=True, capture_output=True)
    return os.environ | {"PYTHONPATH": str(site)}


Ratio = tuple[str, float, float, float]
"""What was run, its seconds now, the earlier commit's seconds, and the target."""


def timed(out: Path, *arguments: str, variables: dict[str, str] | None = None) -> float:
    """Seconds on the clock, with the imports, the scripts and the page."""
    command = [*PROGRAM, "run", *arguments, "--device", "cpu", "--out", str(out)]
    started = time.perf_counter()
    subprocess.run(command, cwd=out.parent, env=variables, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def print_changes(then: Path, now: Path) -> None:
    old, new = ({cell.id: cell for cell in files.load(run).cells} for run in (then, now))
    changes = Counter(
        f"{cell.backend} {cell.order}: {cell.status} -> {new[i].status if i in new else 'missing'}"
        for i, cell in old.items()
        if i not in new or new[i].status != cell.status
    )
    print(f"{len(old)} cells then, and {len(new)} now. Changed: {dict(changes)}")


def of_default(folder: Path, earlier: dict[str, str]) -> Iterator[Ratio]:
    then = timed(folder / "default-then", variables=earlier)
    yield "default", timed(folder / "default"), then, 0.6
    print_changes(folder / "default-then", folder / "default")
    yield "quick", timed(folder / "quick", "--profile=quick"), then, 1 / 12
    for name in BACKENDS:
        yield f"pr, {name}", timed(folder / name, "--profile=pr", f"--backend={name}"), then, 1 / 4


def of_full(folder: Path, earlier: dict[str, str], part: str) -> Iterator[Ratio]:
    then = timed(folder / "full-then", "--profile=full", f"--split={part}", variables=earlier)
    # By name, since the profile has grown and would be split in another way.
    cases = dict.fromkeys(ids.case_id(cell.id) for cell in files.load(folder / "full-then").cells)
    yield f"{part} of full", timed(folder / "full", "--profile=full", *cases), then, 0.7
    print_changes(folder / "full-then", folder / "full")


def report(ratios: Iterator[Ratio]) -> bool:
    """Whether all met their targets."""
    met = True
    for name, now, then, target in ratios:
        verdict = "met" if now / then <= target else "MISSED"
        figures = f"{now:.0f} s against {then:.0f} s, ratio {now / then:.3f}, target {target:.3f}"
        print(f"{name}: {figures}, {verdict}", flush=True)
        met &= now / then <= target
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", nargs="*", default=["default", "full"])
    parser.add_argument("--against", default="a9c7fc7")
    parser.add_argument("--part", default="1/41", help="of `full`")
    parser.add_argument("--out", type=Path, default=Path("qfsdp-results/commits"))
    args = parser.parse_args()
    folder, met = args.out.resolve(), True
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        earlier = installed(args.against, Path(temporary))
        if "default" in args.profiles:
            met &= report(of_default(folder, earlier))
        if "full" in args.profiles:
            met &= report(of_full(folder, earlier, args.part))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
