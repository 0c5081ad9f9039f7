"""A cell's script, and a case's snippet. docs/gate.md says which form of script a cell gets."""

import ast
import sys
from typing import Any

import torch
from packaging.requirements import Requirement

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case, Outcome

from ..kit import ops, scenarios
from ..kit.checks import CHECKS
from ..kit.op_checks import OP_CHECKS
from ..kit.verdict import tolerance
from ..scenarios import SCENARIOS
from ..stacks import accelerate_scenario as accelerate
from . import outside
from .copying import read_module
from .rendering import facts, is_built_in, render

COMPARED = ("forward", "memory", "state_dict", "checkpoint")
_RAISED = ("error", "crash", "hang")


def _facts(case: Case, check: str, adapter: Adapter, recipe: Recipe, seed: int) -> dict[str, Any]:
    needs = [*adapter.packages, *recipe.packages]
    if accelerate.framework(case.scenarios):
        needs += accelerate.PACKAGES
    launches = (OP_CHECKS if case.is_op else CHECKS)[check].launches(case.world_size or 1)
    promise = f"{check} keeps the weight's type, and gives what it does on the dequantized weight"
    if not case.is_op:
        said = sys.modules[CHECKS[check].verify.__module__].__doc__ or check
        promise = said[0].lower() + said[1:].partition("\n")[0].rstrip(".")
    return facts(case, adapter, recipe) | {
        "check": check,
        "seed": seed,
        "promise": promise,
        "launches": launches,
        "packages": [*dict.fromkeys(["torch", *(Requirement(need).name for need in needs)])],
    }


def script(case: Case, check: str, adapter: Adapter, recipe: Recipe, seed: int) -> str:
    """The whole check, copied from the kit."""
    known = _facts(case, check, adapter, recipe, seed)
    table = read_module(ops.__name__ if case.is_op else scenarios.__name__)
    rows = ops.OPS if case.is_op else scenarios.SCENARIOS
    chosen = [check] if case.is_op else [name for name in SCENARIOS if name in case.scenarios]
    known["rows"] = {name: table.text_of(table.entry(name)) for name in chosen if name in rows}
    known["files"] = {} if is_built_in(adapter) else outside.files(adapter)
    # The native tensor and `shardable` cannot be copied. With them comes the real plug-in API.
    installed = case.backend == "native" or "shardable" in case.scenarios
    known["installed"] = installed or outside.needs_this_package(known["files"])
    verify = (OP_CHECKS if case.is_op else CHECKS)[check].verify
    modules = [table.name, verify.__module__]
    return render("whole.jinja", known, modules, [] if known["installed"] else ["qfsdp_matrix"])


def short_script(
    case: Case, check: str, adapter: Adapter, recipe: Recipe, seed: int, seen: Outcome | None
) -> str | None:
    """A script that reads as a bug report, if a template covers the cell and what was `seen`."""
    if not is_built_in(adapter) or case.scenario not in (None, *scenarios.SCENARIOS):
        return None
    known = _facts(case, check, adapter, recipe, seed)
    if case.order == "after" and known["library"]["refuses_sharded"]:
        return None
    if seen and case.is_op:
        return _op_script(known, seen)
    # With a library that saves more than the state dict, only `compare.jinja` can load a model.
    needs_restore = known["library"]["restore"] and check in ("checkpoint", "reshard")
    if seen and seen.status in _RAISED and not (needs_restore and seen.stage == check):
        return render("error.jinja", known | {"stage": seen.stage})
    if case.scenario != "base" or check not in COMPARED or case.world_size == 1:
        return None
    known["tolerance"] = tolerance(getattr(torch, recipe.dtype), reordered=False)
    return render("compare.jinja", known)


def _op_script(known: dict[str, Any], seen: Outcome) -> str | None:
    table, op = read_module(ops.__name__), ops.OPS.get(known["check"])
    drops_type = op and seen.message.startswith("an op drops the quantized type")
    if not (drops_type or seen.status in _RAISED):
        return None
    calls = [
        table.text_of(call.body) if isinstance(call, ast.Lambda) else f"{table.text_of(call)}(w, v)"
        for call in map(table.entry, op.calls if op else ())
    ]
    known |= {"op": op, "calls": calls, "drops_type": drops_type}
    text = render("op.jinja", known, [table.name])
    # Another torch's FSDP2 may dispatch an op that the template does not try.
    return text if all(name in text for name in seen.metrics.get("missing", ())) else None


def snippet(case: Case, adapter: Adapter, recipe: Recipe) -> str:
    """The lines that set a case up in a user's own program."""
    known = facts(case, adapter, recipe)
    name = "accelerate" if known["framework"] else "by_hand"
    return render(f"snippet_{name}.jinja", known).lstrip()
