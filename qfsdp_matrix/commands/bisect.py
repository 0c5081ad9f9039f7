"""The `bisect` command."""

import argparse
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.releases import children, distributions, pip
from qfsdp_matrix.releases.cache import Cache, is_release
from qfsdp_matrix.releases.search import alike, first_change
from qfsdp_matrix.report.text import one_line
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import Cell, Outcome, Results

_PASSED_ON = ("model", "layers", "seed", "device", "timeout")
# A library that is first imported in the middle of a check fails at that check's stage.
_IN_AN_IMPORT = re.compile(r'File "[^/"]+(?:/__init__)?\.py", line \d+, in <module>')
_say = partial(print, flush=True)  # a step may take minutes, and the output may be a pipe


class _Untestable(Exception):
    """A release that says nothing about the cell."""


class _Trials:
    """Runs one cell on releases of one distribution, and prints each step."""

    def __init__(self, args: argparse.Namespace, distribution: distributions.Distribution) -> None:
        self._distribution = distribution
        self._cache = Cache(args.cache, lambda text: _say(f"  {text}"))
        self._run = ["run", args.cell, "--no-code"]
        self._run += [f"--adapter={adapter}" for adapter in args.adapters]
        self._run += [f"--{k}={v}" for k in _PASSED_ON if (v := getattr(args, k)) is not None]
        self.cells: dict[Version, Cell] = {}
        self.recorded = True
        """Whether the results name the distribution, as they do all that a cell is known to use."""

    def end(self, which: str, version: Version) -> Cell:
        try:
            return self._cell(version)
        except _Untestable as reason:
            raise UsageError(
                f"{self._distribution.name} {version} {reason}\n"
                f"Both ends must run: put that right, or give another {which}"
            ) from None

    def like(self, old: Cell, version: Version) -> bool | None:
        try:
            return alike(old, self._cell(version))
        except _Untestable as reason:
            _say(f"  skipped: {version} {reason}")
            return None

    def _cell(self, version: Version) -> Cell:
        _say(f"Trying {self._distribution.name} {version}")
        release = distributions.release(self._distribution, version)
        results = self._results(release)
        cell = results.cells[0]
        if cell.stage == "import" or _IN_AN_IMPORT.search(cell.traceback):
            raise _Untestable(f"cannot be imported: {one_line(cell.message)}")
        if cell.status in ("untested", "harness_error"):
            raise _Untestable(f"gives no verdict: {_describe(cell)}")
        used = {canonicalize_name(name): v for name, v in results.environment.packages.items()}
        found = used.get(canonicalize_name(self._distribution.name))
        if found is None:
            self.recorded = False
        elif not is_release(found.split()[0], release):
            raise _Untestable(f"was not used: the run found {found} ahead of it on sys.path")
        _say(f"  {_describe(cell)}")
        self.cells[version] = cell
        return cell

    def _results(self, release: distributions.Revision) -> Results:
        try:
            with (
                self._cache.packages([release]) as packages,
                tempfile.TemporaryDirectory(prefix="qfsdp-", ignore_cleanup_errors=True) as out,
            ):
                done = children.program([*self._run, "--out", out], packages)
                results = files.load(Path(out)) if Path(out, files.NAME).exists() else None
        except pip.NotInstalled as error:
            raise _Untestable(f"cannot be installed: {one_line(str(error), 400)}") from None
        if results is None or len(results.cells) != 1:
            lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
            last = lines[-1].removeprefix("qfsdp-matrix: ") if lines else f"exit {done.returncode}"
            raise _Untestable(f"cannot be run: {one_line(last, 400)}")
        return results


def main(args: argparse.Namespace) -> int:
    children.interrupt_on_signals()
    distribution = distributions.named(args.package)
    name, old, new = distribution.name, _version(args.old), _version(args.new)
    if old >= new:
        raise UsageError(f"OLD must be an earlier release than NEW, and {old} is not before {new}")
    _check_cell(args)
    releases = _releases(name, old, new)
    old, new = releases[0], releases[-1]  # as the index spells them
    _say(f"{len(releases)} releases of {name}, from {old} to {new}")

    trials = _Trials(args, distribution)
    first, last = trials.end("OLD", old), trials.end("NEW", new)
    if not trials.recorded:
        _say(f"The results do not record {name}, so its version in the runs is not confirmed.")
    if alike(first, last):
        _say(f"\nBoth ends agree, so there is nothing to search for: {_describe(last)}")
        return 1
    before, *skipped, after = first_change(releases, lambda version: trials.like(first, version))

    _say("")
    for side, version in (("Before", before), ("After", after)):
        _say(f"{side}, in {version}: {_describe(trials.cells[version])}")
    if skipped:
        names = ", ".join(map(str, skipped))
        _say(
            f"The change lies in the range {skipped[0]} to {after}, since {names} could not be"
            f" tested. {after} is the first that is known to differ."
        )
    if not alike(trials.cells[after], last):
        _say(f"There is a further change by {new}: {_describe(last)}")
        _say(f"To find it, search again from {after} to {new}.")
    _say(f"{name}=={after}")
    return 0


def _describe(outcome: Outcome) -> str:
    if outcome.status == "pass":
        return "pass"
    return f"{outcome.status}: {one_line(outcome.summary)}"


def _version(text: str) -> Version:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        raise UsageError(f"{text!r} is not a version; give a release's, such as 1.2.0") from None


def _check_cell(args: argparse.Namespace) -> None:
    """Before anything is installed, which for torch takes gigabytes."""
    advice = "give one cell's whole id, as `qfsdp-matrix list` prints them"
    if not ids.is_cell(args.cell) or set(args.cell) & set("*?["):
        raise UsageError(f"{args.cell!r} is not a cell; {advice}")
    selection = Selection(
        (args.cell,), adapters=tuple(args.adapters), model=args.model, layers=args.layers
    )
    try:
        count = len(cell_ids(Matrix(selection).plan))
    except UsageError as error:
        if isinstance(error.__context__, ImportError):
            return  # the user's file may import the package, which only the runs are sure to have
        raise
    if count > 1:
        raise UsageError(f"{args.cell!r} matches {count} cells; {advice}")


def _releases(name: str, old: Version, new: Version) -> list[Version]:
    """From OLD to NEW. A pre-release counts only as one of the ends."""
    listing = pip.releases(name)
    absent = [end for end in (old, new) if end not in listing.versions]
    if absent and listing.unreachable:
        raise UsageError(
            f"pip cannot reach its index: {listing.unreachable}."
            " Check the network, and the index that `pip config list` shows"
        )
    if not listing.versions:
        raise UsageError(
            f"unknown package {name!r}: pip's index has no release of it for this Python and"
            " platform. Give the name that `pip install` takes"
        )
    if absent:
        raise unknown(f"version of {name}", str(absent[0]), map(str, listing.versions))
    if listing.unreachable:
        warning = f"pip cannot reach {listing.unreachable}, so some releases may be missing"
        print(f"qfsdp-matrix: {warning}", file=sys.stderr)
    return [
        v for v in listing.versions if v in (old, new) or (old < v < new and not v.is_prerelease)
    ]
