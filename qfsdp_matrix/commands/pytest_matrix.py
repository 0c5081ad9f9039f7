"""The working part of the pytest plug-in: the CLI's planner and worker, driven by tests."""

import argparse
import shlex
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from qfsdp_matrix.analysis.findings import rerun_command
from qfsdp_matrix.commands import arguments
from qfsdp_matrix.commands.publishing import publish_anew
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.gate import policy, waivers
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Execution, Selection
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import Cell, Results

_OBSERVED = pytest.StashKey[str]()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class MatrixTests:
    """Registered as a plug-in in each process that meets a matrix test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._exit = ExitStack()
        self._session: Any = None
        self._selected: dict[ids.Case, list[str]] = {}
        self._cells: dict[str, Cell] = {}
        self._reported: list[Results] = []
        self._started = time.monotonic()
        self._matrix: Any = None
        self.expected = 0
        self._judged = False
        """There is a baseline. Under xdist, only the workers have read it."""

    def collect(
        self, folder: Path, words: Sequence[str], baseline: Any, waiver_file: Any
    ) -> list[str]:
        def path(option: str, declared: Any) -> Path | None:
            given = self._config.getoption(option)
            return Path(given) if given else declared and folder / declared

        parser = _Parser(allow_abbrev=False)
        arguments.add_selection(parser)
        arguments.add_execution(parser)
        words = [str(folder / w) if ".py:" in w and not w.startswith("-") else w for w in words]
        try:
            if self._matrix:
                raise UsageError("a pytest run takes one matrix_test; give it all the arguments")
            args = parser.parse_intermixed_args(
                [*words, *shlex.split(self._config.getoption("qfsdp_args"))]
            )
            self._execution = arguments.settings(Execution, args)
            self._matrix = Matrix(arguments.settings(Selection, args))
            file = path("qfsdp_baseline", baseline)
            self._baseline = files.load(file) if file else None
            file = path("qfsdp_waivers", waiver_file)
            self._waivers = waivers.load(file) if file else []
        except UsageError as error:
            raise pytest.Collector.CollectError(f"qfsdp-matrix: {error}") from None
        self._known = {cell.id: cell for cell in self._baseline.cells} if self._baseline else {}
        return cell_ids(self._matrix.plan)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Only the checks that -k left are run."""
        for item in session.items:
            if hasattr(item, "callspec") and (cell_id := item.callspec.params.get("qfsdp_cell")):
                case, check = ids.parse(cell_id)
                self._selected.setdefault(case, []).append(check)
                self.expected += 1

    def run(self, item: pytest.Item, cell_id: str) -> None:
        if self._session is None:
            try:
                self._open()
            except UsageError as error:
                pytest.fail(f"qfsdp-matrix: {error}", pytrace=False)
        if cell_id not in self._cells:
            case = ids.parse(cell_id)[0]
            cells = self._session.cells_of(self._worker, case, self._selected[case])
            self._cells |= {cell.id: cell for cell in cells}
        cell, old = self._cells[cell_id], self._known.get(cell_id)
        results = self._empty.model_copy(update={"cells": [cell]})
        item.stash[_OBSERVED] = results.model_dump_json()

        summary = f"{cell.status}: {cell.message.partition(chr(10))[0]}"
        result, change = policy.as_test(
            old, cell, self._baseline or results, results, self._waivers
        )
        waiver = change and change.waiver
        if change and change.figure:
            summary = f"a figure is worse: {change.figures}"
            if not waiver:
                pytest.fail(summary, pytrace=False)
        if result == "pass":
            return
        if result == "xfail":
            pytest.xfail(f"{summary} (waived: {waiver.reason})" if waiver else summary)
        if result == "skip":
            pytest.skip(summary)
        was = f" (the baseline has {old.status})" if old else ""
        heading = f"{cell.status} at {cell.stage} on rank {cell.rank}{was}: {cell.message}"
        rerun = f"rerun: {rerun_command(cell, results)}"
        pytest.fail("\n".join(filter(None, [heading, cell.traceback, rerun])), pytrace=False)

    def _open(self) -> None:
        from qfsdp_matrix.commands.session import Session

        xdist = getattr(self._config, "workerinput", {"workerid": "gw0", "workercount": 1})
        index, count = int(xdist["workerid"].removeprefix("gw")), xdist["workercount"]
        scratch = Path(self._exit.enter_context(tempfile.TemporaryDirectory()))
        session = Session(self._matrix, replace(self._execution, jobs=count), scratch)
        if count > len(session.gpu_sets):
            raise UsageError(
                f"{count} workers would share GPUs; this machine has room for"
                f" -n {len(session.gpu_sets)}"
            )
        self._empty = session.empty_results()
        if self._baseline:
            policy.require_comparable(self._baseline, self._empty)
        self._worker = self._exit.enter_context(session.worker(index % count))
        self._session = session

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and _OBSERVED in item.stash:
            report.qfsdp_results = item.stash[_OBSERVED]  # xdist carries it to the controller
            report.qfsdp_judged = self._baseline is not None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if observed := getattr(report, "qfsdp_results", None):
            self._reported.append(Results.model_validate_json(observed))
            self._judged = getattr(report, "qfsdp_judged", False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._exit.close()
        if hasattr(self._config, "workerinput") or not self._reported:
            return
        cells = {part.cells[0].id: part.cells[0] for part in self._reported}
        results = self._reported[0].model_copy(update={"cells": list(cells.values())})
        results.complete = len(cells) == self.expected
        results.run.planned = self.expected
        results.run.seconds = round(time.monotonic() - self._started, 1)
        folder = self._config.invocation_params.dir / self._config.getoption("qfsdp_out")
        lines = [f"qfsdp-matrix results: {folder / files.NAME}"]
        lines += publish_anew(results, folder)
        if self._judged and session.exitstatus == pytest.ExitCode.OK:
            try:
                policy.require_it_ran(results.cells, results.run.roles.control, named=False)
            except UsageError as error:
                lines.append(f"qfsdp-matrix: {error}")
                session.exitstatus = 2
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line("\n" + "\n".join(lines))
