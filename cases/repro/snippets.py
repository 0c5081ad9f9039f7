"""The lines that set a case up in a user's own program."""

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case

from ..stacks import accelerate_scenario as accelerate
from .rendering import facts, render


def snippet(case: Case, adapter: Adapter, recipe: Recipe) -> str:
    name = "accelerate" if accelerate.NAME in case.scenarios else "by_hand"
    return render(f"snippet_{name}.jinja", facts(case, adapter, recipe)).lstrip()
