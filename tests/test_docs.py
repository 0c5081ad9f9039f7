"""The tables of findings say what their one source says, and the pages' links lead somewhere."""

import re

import pytest

from known_faults import updated
from product import ROOT, recorded
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.analysis.notes import note_for


def test_the_findings_are_up_to_date():
    runs = [recorded(file) for file in sorted((ROOT / "reports").rglob("*.json"))]
    page = (ROOT / "docs/findings.md").read_text()
    assert page == updated(page, runs), "run `nox -s docs`"
    assert "all keys matched" in page


def test_every_silent_finding_has_a_note():
    cells = (finding.example for finding in findings(recorded("full.json")))
    assert [cell.id for cell in cells if cell.status == "wrong" and not note_for(cell)] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
