"""Runs the matrix as pytest tests, one for each cell.

pytest loads this module in every run, so it imports nothing more until a matrix test is found.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from qfsdp_matrix.results.ids import case_id, is_cell

if TYPE_CHECKING:
    from qfsdp_matrix.commands.pytest_matrix import MatrixTests

__all__ = ["matrix_test"]

_TESTS = pytest.StashKey["MatrixTests"]()


def matrix_test(
    *arguments: str, baseline: str | Path | None = None, waivers: str | Path | None = None
) -> Callable[..., None]:
    """A test function for the cells that `qfsdp-matrix run ARGUMENTS` would run.

    Assign it to a name that starts with `test_`. The known failures of `baseline` are xfails.
    Relative paths start at the test file's folder.
    """

    def test(qfsdp_cell: str, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        request.config.stash[_TESTS].run(request.node, qfsdp_cell)

    test.qfsdp_matrix = arguments, baseline, waivers  # type: ignore[attr-defined]
    return test


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("qfsdp-matrix").addoption
    add(
        "--qfsdp-args",
        default="",
        metavar="ARGS",
        help="more arguments, as `qfsdp-matrix run` takes",
    )
    add("--qfsdp-baseline", metavar="RESULTS", help="its known failures are xfails")
    add("--qfsdp-waivers", metavar="FILE", help="the changes it excuses are xfails")
    add("--qfsdp-out", default="qfsdp-results", metavar="DIR", help="where results.json goes")


def _tests(config: pytest.Config) -> MatrixTests:
    if _TESTS not in config.stash:
        from qfsdp_matrix.commands.pytest_matrix import MatrixTests

        config.stash[_TESTS] = MatrixTests(config)
        config.pluginmanager.register(config.stash[_TESTS])
    return config.stash[_TESTS]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if request := getattr(metafunc.function, "qfsdp_matrix", None):
        cell_ids = _tests(metafunc.config).collect(metafunc.definition.path.parent, *request)
        metafunc.parametrize("qfsdp_cell", cell_ids)


def _is_cell_test(node_id: str) -> bool:
    return node_id.endswith("]") and is_cell(node_id[:-1].rpartition("[")[2])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    """Keep a case's cells on one worker. The controller learns only here that there are any."""
    config = node.config
    cells = [node_id for node_id in ids if _is_cell_test(node_id)]
    if not cells or _TESTS in config.stash:
        return
    _tests(config).expected = len(cells)
    if config.option.dist in ("loadfile", "loadscope"):  # these keep them together already
        return
    from xdist.scheduler import LoadScopeScheduling

    class ByCase(LoadScopeScheduling):  # type: ignore[misc]
        def _split_scope(self, nodeid: str) -> str:
            return case_id(nodeid) if _is_cell_test(nodeid) else nodeid

    # Sorting the cases by size would interleave the backends, and each change costs an import.
    config.option.loadscopereorder = False
    controller = config.pluginmanager.getplugin("dsession")
    workers, controller.sched = controller.sched.nodes, ByCase(config, controller.log)
    for worker in workers:
        controller.sched.add_node(worker)
