"""The tables of findings say what their one source says, and name scripts that exist."""

import pytest

from product import ROOT
from qfsdp_matrix.analysis.notes import notes
from qfsdp_matrix.report.known_faults import updated
from qfsdp_matrix.results import files


def test_the_findings_are_up_to_date():
    runs = [files.load(file) for file in sorted((ROOT / "reports").rglob("*.json"))]
    page = (ROOT / "docs/findings.md").read_text()
    assert page == updated(page, runs), "run `nox -s docs`"
    assert "checkpoint_loses_scales` |" in page


@pytest.mark.parametrize("script", [note.script for note in notes() if note.script])
def test_a_notes_script_exists(script):
    file, name = script.split()
    assert f"def {name}(" in (ROOT / "examples/faults" / file).read_text()
