"""The matrix as a backend's own test suite would run it."""

import re
import subprocess
import sys

import pytest

from product import ROOT, TOY, cells_in, made_up, statuses, toy


def pytest_in(folder, *arguments, code):
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def test_cells_run_as_tests_and_leave_their_results(tmp_path):
    expected = {toy("sound"): "pass", toy("needs_a_package"): "untested"}
    (tmp_path / "test_mine.py").write_text(
        "from qfsdp_matrix.pytest_plugin import matrix_test\n"
        f"test_cell = matrix_test(*{[*expected, *TOY]}, '--device', 'cpu')\n"
    )
    assert "1 passed, 1 skipped" in pytest_in(tmp_path, code=0)
    assert statuses(cells_in(tmp_path / "qfsdp-results")) == expected


@pytest.mark.slow
def test_xdist_keeps_cases_together_and_known_failures_are_xfails(tmp_path):
    expected = {
        toy("sound"): "pass",
        toy("sound", "inference"): "pass",
        toy("sound", "backward"): "pass",
        toy("dropped"): "wrong",
        toy("slightly_off"): "wrong",
        toy("needs_a_package"): "untested",
    }
    made_up(tmp_path / "baseline.json", {toy("dropped"): "wrong", toy("slightly_off"): "error"})
    (tmp_path / "test_mine.py").write_text(
        "from qfsdp_matrix.pytest_plugin import matrix_test\n"
        f"test_cell = matrix_test(*{[*expected, toy('hangs'), *TOY]}, baseline='baseline.json')\n"
    )
    printed = pytest_in(tmp_path, "-n", 2, "-k", "not hangs", "--qfsdp-args=--device cpu", code=1)
    assert "1 failed, 3 passed, 1 skipped, 1 xfailed" in printed
    assert "the baseline has error" in printed
    assert len(set(re.findall(r"\[(gw\d)\].* PASSED .*toy/sound/", printed))) == 1
    assert statuses(cells_in(tmp_path / "qfsdp-results")) == expected
    assert '"complete": true' in (tmp_path / "qfsdp-results/results.json").read_text()


@pytest.mark.slow
def test_cases_collects_what_the_cli_lists(cli):
    printed = pytest_in(ROOT, "cases", "--collect-only", "-qq", code=0)
    assert re.findall(r"test_cell\[(.*)\]", printed) == cli("list").split()


def test_a_run_that_does_not_use_it_imports_nothing_heavy(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test():\n"
        "    assert not {'torch', 'pandas', 'pydantic'} & set(sys.modules)\n"
    )
    assert "1 passed" in pytest_in(tmp_path, code=0)
    assert not (tmp_path / "qfsdp-results").exists()
