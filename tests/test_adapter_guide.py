"""The example in docs/adapters.md is the one that runs."""

import pytest

from product import ROOT, run, statuses

EXAMPLE = ROOT / "examples/rounding_adapter.py"


def test_the_guide_shows_the_example():
    assert EXAMPLE.read_text().partition("\n\n")[2] in (ROOT / "docs/adapters.md").read_text()


@pytest.mark.slow
def test_the_example_gives_what_the_guide_says(tmp_path):
    cells = run(tmp_path, "--adapter", f"{EXAMPLE}:Rounding")
    assert len(cells) == 40
    assert statuses(cells) == {i: "unsupported" if "fsdp1/after" in i else "pass" for i in cells}
