"""The lines that set a case up in a user's own program."""

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case

from .rendering import facts, render


def snippet(case: Case, adapter: Adapter, recipe: Recipe) -> str:
    known = facts(case, adapter, recipe)
    name = "accelerate" if known["framework"] else "by_hand"
    return render(f"snippet_{name}.jinja", known).lstrip()
