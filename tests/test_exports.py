"""A backend's message stays text in every format."""

import csv
from xml.etree import ElementTree

import pytest

from product import made_up

MESSAGE = '=HYPERLINK("x") | <b>&amp;</b> `tick` \x00\x1b[31m]]> é\n# second line'
CELLS = {
    "torchao/nf4/op/split": {"status": "error", "message": MESSAGE, "traceback": MESSAGE},
    "torchao/nf4/op/to": "untested",
    "torchao/nf4/fsdp2/before/base/w2/forward": {"status": "pass", "metrics": {"error": 0.5}},
}


@pytest.fixture
def out(cli, tmp_path):
    formats = [word for kind in ("markdown", "csv", "junit") for word in ("--format", kind)]
    cli("report", made_up(tmp_path / "r.json", CELLS, complete=False), *formats, "--out", tmp_path)
    return tmp_path


def test_csv_holds_no_formula(out):
    with (out / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == list(CELLS)
    assert rows[0]["message"].startswith("'=HYPERLINK")
    assert "é\n# second" in rows[0]["message"]
    assert (rows[2]["world_size"], rows[2]["error"]) == ("2", "0.5")


def test_junit_parses_and_an_unfinished_run_is_an_error(out):
    suite = ElementTree.parse(out / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["4", *"111"]
    assert "<b>&amp;</b>" in suite.find("testcase/failure").get("message")


def test_markdown_keeps_a_message_in_one_code_span(out):
    text = (out / "report.md").read_text()
    assert '`` =HYPERLINK("x") | <b>&amp;</b> `tick` ]]> é # second line ``' in text
    assert "| `torchao/nf4` | pass | error 1/2 |" in text
    assert "unfinished" in text


def test_junit_names_differ_between_devices_and_runs(cli, tmp_path):
    cpu, gpu = (made_up(tmp_path / device, CELLS, device=device) for device in ("cpu", "cuda"))
    names = []
    for runs in ([cpu], [gpu], [cpu, gpu, gpu]):
        cli("report", *runs, "--format", "junit", "--out", tmp_path)
        names += [c.get("name") for c in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")]
    assert names[:3] == list(CELLS)
    assert len(set(names)) == len(names) == 15
