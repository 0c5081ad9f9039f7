"""What a script copies out of the kit, and that it can do so for every cell."""

import pytest

from qfsdp_cases.kit.checks import CHECKS
from qfsdp_cases.repro.copying import Copies, Module
from qfsdp_cases.repro.imports import statements
from qfsdp_cases.scenarios import SCENARIOS
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results.ids import Case

FIRST = """import json, os
from .second import shared
from . import second

# Why it is two.
FACTOR = 2

def used(values, json=None):
    for value in values:
        break
    else:
        return second.far(os.sep) * shared * FACTOR

def unused():
    return json.dumps(0)
"""
SECOND = """shared = 3

def far(text):
    return len(text)

def used():
    pass

def sum():
    pass
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    package = tmp_path_factory.mktemp("copied") / "a_kit"
    package.mkdir()
    for name, text in {"__init__": "", "first": FIRST, "second": SECOND}.items():
        (package / f"{name}.py").write_text(text)
    return package.parent


@pytest.fixture
def copy_for(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)

    def call(code, imports="from a_kit.first import used"):
        copies = Copies(("a_kit",))
        copies.add_for(code, [Module("imports", imports)])
        return copies

    return call


def test_only_what_is_used_is_copied_and_it_is_not_changed(copy_for):
    copies = copy_for("used([])")
    assert copies.by_module() == {
        "a_kit.second": ["shared = 3", "def far(text):\n    return len(text)"],
        "a_kit.first": ["# Why it is two.\nFACTOR = 2", FIRST.split("\n\n")[2]],
    }
    assert list(copies.by_module()) == ["a_kit.second", "a_kit.first"]
    assert (statements(copies.imports, "standard"), copies.modules) == ("import os\n", {"second"})


@pytest.mark.parametrize(
    ("code", "imports", "says"),
    [
        ("used(second.used)", "from a_kit.first import used, second", "`used` from"),
        ("def far(): used([])", "from a_kit.first import used", "`far` from"),
        ("sum(second.sum())", "from a_kit import second", "`sum` from"),
        ("other([])", "from a_kit.first import used as other", "cannot rename"),
    ],
)
def test_a_name_with_two_meanings_is_refused(copy_for, code, imports, says):
    with pytest.raises(ValueError, match=says):
        copy_for(code, imports)


def test_every_check_can_be_copied_with_every_adapter_and_every_scenario():
    matrix = Matrix(Selection())
    every = "+".join(sorted(SCENARIOS))  # more than any cell combines, so that all names meet
    for name, backend in matrix.backends.items():
        recipe = next(iter(backend.recipes))
        cells = [(Case(name, recipe, "fsdp2", "before", every, 2), check) for check in CHECKS]
        cells += [(Case(name, recipe), op) for op in ("distribute", "save_load", "fsdp2_dispatch")]
        for case, check in cells:
            compile(matrix.script(case, check, whole=True), case.cell(check), "exec")


def test_every_built_in_recipe_has_its_lines():
    matrix = Matrix(Selection())
    for name, backend in matrix.backends.items():
        for recipe in backend.recipes:
            for scenario in ("base", "accelerate"):
                case = Case(name, recipe, "fsdp2", "before", scenario, 2)
                compile(matrix.snippet(case), case.id, "exec")
