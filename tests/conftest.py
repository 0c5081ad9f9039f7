import sys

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
def cli(capsys, monkeypatch):
    """Runs a command that starts no ranks, in this process, and returns all that it printed."""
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
