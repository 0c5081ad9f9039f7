import sys
from dataclasses import replace

import pytest

from qfsdp_matrix.cli import main
from qfsdp_matrix.runner import lifetime

pytest.register_assert_rewrite("product")
lifetime.collect_rarely()

# These start first, so that the short ones fill the end of the run.
LONGEST = ("checks", "runner", "real_backends", "repro", "interruption", "accelerate")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST)
    if not config.option.markexpr:
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's file adds its folder, in which a later test must not find modules."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def commands(monkeypatch):
    """What a run in this process asks of its ranks. Each kind is said to take a fixed time."""
    from qfsdp_matrix.runner.rank_group import RankGroup

    asked, ask = [], RankGroup.ask

    def noting(self, command, stage):
        action = getattr(command, "action", "join")
        asked.append(action)
        seconds = {"prepare": 1, "run": 10}.get(action, 100)
        return replace(ask(self, command, stage), seconds=seconds)

    monkeypatch.setattr(RankGroup, "ask", noting)
    return asked


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and returns all that it printed."""
    from product import ROOT, recorded
    from qfsdp_matrix.results import files

    def load_once(path, load=files.load):
        return recorded(path) if path.resolve().is_relative_to(ROOT / "reports") else load(path)

    monkeypatch.setattr(files, "load", load_once)

    def call(*arguments, code=0):
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            returned = stop.code
        printed = "".join(capsys.readouterr())
        assert returned == code, printed
        return printed

    return call
