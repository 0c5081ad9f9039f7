"""The kit as the core sees it."""

from collections.abc import Sequence
from itertools import combinations

from qfsdp_matrix import Recipe
from qfsdp_matrix.suite import Case, ModelSpec, Needs, Placement, Roles, Suite, UsageError

from .kit.check import Check
from .kit.checks import CHECKS
from .kit.op_checks import OP_CHECKS
from .kit.ops import DISPATCH
from .kit.scenarios import MODEL
from .scenarios import SCENARIOS
from .stacks import own_model
from .trials import KitTrial


def _needs(check: Check) -> Needs:
    return Needs(
        check.launches,
        explained_by=check.explained_by,
        applies=lambda recipe: not (check.frozen_only and recipe.trainable),
        bytes_per_parameter=lambda recipe: check.bytes_per_parameter[recipe.trainable],
    )


def _op_needs(name: str, check: Check) -> Needs:
    weights = ("tensor",) if name == DISPATCH else ("tensor", "packed")
    grouped = check.launches(1) != (1,)
    return Needs(check.launches, grouped, applies=lambda recipe: recipe.weight in weights)


def _placement(names: Sequence[str]) -> Placement:
    parts = [SCENARIOS[name] for name in names]
    for (a, one), (b, other) in combinations(zip(names, parts, strict=True), 2):
        if both := [thing for thing in one.sets if thing in other.sets]:
            raise UsageError(f"the scenarios {a} and {b} cannot combine: both set {both[0]}")

    def applies(case: Case, recipe: Recipe, own: bool) -> bool:
        stores = recipe.quantizes and not recipe.trainable and recipe.weight != "float"
        return all(
            part.only_fsdp in (None, case.fsdp)
            and part.only_order in (None, case.order)
            and part.fits(case.world_size or 1)
            and (stores or not part.only_frozen)
            and not (own and MODEL in part.sets)
            for part in parts
        )

    return Placement(max((part.world_size or 0 for part in parts), default=0) or None, applies)


def _preload_model(model: ModelSpec) -> None:
    if model.packages:
        own_model.skeleton(model)  # imports its architecture


CATALOG = Suite(
    version=2,
    roles=Roles(control="control", scenario="base"),
    scenarios=tuple(SCENARIOS),
    default_scenarios=("base", "shardable"),
    placement=_placement,
    checks={name: _needs(check) for name, check in CHECKS.items()},
    ops={name: _op_needs(name, check) for name, check in OP_CHECKS.items()},
    trial=KitTrial,
    smoke_check="backward",
    rehearsed_checks=("optimizer", "memory", "checkpoint"),
    rehearsed_scenarios=("compile",),
    locate_model=own_model.locate,
    preload_model=_preload_model,
    inspect_model=own_model.inspect,
)
