"""What a run shows on a terminal of the usual width."""

import re

import pytest

from product import recorded
from qfsdp_matrix.report.answers import terminal


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def results():
    return recorded("full.json")


def test_the_matrix_names_every_recipe_in_full(results, capsys):
    terminal.summary(results)
    matrix = capsys.readouterr().out.partition("Each square")[0]
    assert {cell.recipe for cell in results.cells} <= set(matrix.split())
    assert "…" not in matrix


def test_a_long_id_does_not_cut_the_count(results, capsys):
    with terminal.progress(18000, 18354) as advance:
        advance(max(results.cells, key=lambda cell: len(cell.id)))
    assert "18001/18354" in capsys.readouterr().out


def test_it_ends_with_the_worst_rows_of_the_most_used_format(results):
    lines = terminal.what_it_found(results).splitlines()
    assert lines[3] == "bitsandbytes load_in_4bit with nf4"
    assert re.fullmatch(r"  FSDP2, accelerate +not sharded +works .* works", lines[4])
    assert "qfsdp-matrix fix --" in lines[-1]
