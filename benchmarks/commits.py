"""The time that this checkout takes for the same cells as an earlier commit.

    python benchmarks/commits.py [--against COMMIT] [--part K/N] [default] [full]

The two take turns on this machine, in this environment. `full` is sampled by one part of a split.
Exits 1 if a ratio misses its target.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from qfsdp_matrix.results import files, ids

ROOT = Path(__file__).parent.parent
TARGET = 0.5
PROGRAM = (sys.executable, "-m", "qfsdp_matrix")


def installed(commit: str, folder: Path) -> dict[str, str]:
    """The environment variables under which the program is that commit's."""
    archive, site = folder / "source.zip", folder / "site"
    subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, archive
    subprocess.run(pip, check=True, capture_output=True)
    return os.environ | {"PYTHONPATH": str(site)}


def timed(arguments: list[str], out: Path, variables: dict[str, str]) -> tuple[float, float]:
    """Seconds on the clock, and seconds that the whole machine's processors were busy."""

    def busy() -> float:
        times = psutil.cpu_times()
        return float(times.user + times.nice + times.system)

    command = [*PROGRAM, "run", *arguments, "--device", "cpu", "--out", str(out)]
    started, used = time.perf_counter(), busy()
    subprocess.run(command, cwd=out.parent, env=variables, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, busy() - used


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", nargs="*", default=["default", "full"])
    parser.add_argument("--against", default="a9c7fc7")
    parser.add_argument("--part", default="1/17", help="of `full`")
    args = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        then = installed(args.against, folder)
        for profile in args.profiles:
            selection = ["--profile", profile, *(["--split", args.part] * (profile == "full"))]
            before = timed(selection, folder / "then", then)
            old = {cell.id: cell for cell in files.load(folder / "then").cells}
            # By name, since a profile may have grown.
            cases = dict.fromkeys(map(ids.case_id, old))
            checks = dict.fromkeys(cell.check for cell in old.values())
            same = [*cases, "--no-code", "--profile", profile, *(f"--check={c}" for c in checks)]
            now = timed(same, folder / "now", dict(os.environ))
            new = {cell.id: cell for cell in files.load(folder / "now").cells}
            changed = sum(i not in new or new[i].status != old[i].status for i in old)
            ratio = now[0] / before[0]
            missed |= ratio > TARGET
            print(
                f"{profile}: {len(old)} cells in {before[0]:.0f} s, and now {len(new)} in"
                f" {now[0]:.0f} s; {changed} changed status\n"
                f"  ratio {ratio:.2f} (processor time {now[1] / before[1]:.2f})  target {TARGET}"
                f"  {'met' if ratio <= TARGET else 'MISSED'}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
