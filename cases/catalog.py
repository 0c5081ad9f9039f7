"""The kit as the core sees it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from qfsdp_matrix import Recipe
from qfsdp_matrix.suite import Case, ModelSpec, Outcome, Placement, Roles, Suite, UsageError

from .kit.checks import CHECKS, resume
from .kit.cuda_copies import EMULATED
from .kit.op_checks import OP_CHECKS
from .kit.scenarios import MODEL
from .profiles import dropped_from, scenarios_of
from .repro.scripts import script
from .repro.snippets import snippet
from .scenarios import SCENARIOS
from .stacks import accelerate_scenario as accelerate
from .stacks import diffusers_scenario as diffusers
from .stacks import own_model
from .trials import KitTrial


def _refuse_conflicts(names: Sequence[str]) -> None:
    if framework := accelerate.framework(names):
        if others := sorted({*names} - {framework, *accelerate.COMBINES_WITH}):
            raise UsageError(
                f"the scenarios {framework} and {others[0]} cannot combine:"
                f" {framework} takes {', '.join(accelerate.COMBINES_WITH)}"
            )
    elif alone := [name for name in names if name in accelerate.NEED_IT]:
        raise UsageError(
            f"{alone[0]} goes through transformers: use accelerate+{alone[0]} or {alone[0]}+trainer"
        )
    for a, b in combinations(names, 2):
        if both := [thing for thing in SCENARIOS[a].sets if thing in SCENARIOS[b].sets]:
            raise UsageError(f"the scenarios {a} and {b} cannot combine: both set {both[0]}")


def _placement(names: Sequence[str]) -> Placement:
    _refuse_conflicts(names)
    parts, accelerated = [SCENARIOS[name] for name in names], bool(accelerate.framework(names))
    stack = "transformers" if accelerated else diffusers.NAME if diffusers.NAME in names else None

    def applies(case: Case, recipe: Recipe, own: ModelSpec | None) -> bool:
        stores = recipe.quantizes and not recipe.trainable and recipe.weight != "float"
        if own and not own_model.takes(own, case, stack):
            return False
        if recipe.fused_experts and "fused_experts" not in names:
            return False
        if recipe.stack not in (None, stack):
            return False
        if recipe.embeddings and "transformer" not in names:
            return False
        return all(
            part.only_fsdp in (None, case.fsdp)
            and part.only_order in (None, case.order)
            and part.fits(case.world_size or 1)
            and (stores or not part.only_frozen)
            and not (recipe.trainable and part.only_lora)
            and not (own and MODEL in part.sets and part is not diffusers.SCENARIO)
            for part in parts
        )

    workarounds = [accelerate.ON_A_CPU] * accelerated + [EMULATED] * ("cuda_copies" in names)
    workarounds += [diffusers.ON_A_CPU] * (stack == diffusers.NAME)
    placement = Placement(
        max((part.world_size or 0 for part in parts), default=0) or None,
        applies,
        cpu_collectives=any(part.cpu_collectives for part in parts),
        cpu_workaround="; ".join(workarounds),
        left_out=tuple(check for part in parts for check in part.left_out),
    )
    if diffusers.NAME in names:
        placement = replace(placement, packages=diffusers.PACKAGES, modules=diffusers.MODULES)
    if not accelerated:
        return replace(placement, left_out=(*placement.left_out, "export"))
    modules = (
        f"{__package__}.stacks.{'trainer' if accelerate.TRAINER in names else 'accelerated'}",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
        "transformers.models.gpt_oss.modeling_gpt_oss",
    )
    return replace(placement, packages=accelerate.PACKAGES, modules=modules)


def _whose_on_any_machine(case: Case, control: Outcome) -> str | None:
    if re.search("uniform (original parameter )?dtype", control.message):
        return "torch"  # both generations refuse several float dtypes in one unit
    if accelerate.framework(case.scenarios) and control.cause == resume.NOT_LOADED:
        return "peft"  # it goes by the names of the parameters
    is_flat_dora = "dora" in case.scenarios and case.fsdp == "fsdp1"
    if is_flat_dora and control.message.startswith("IndexError"):
        return "peft"  # it reads the adapters' shapes while they are flat slices
    return None


def _preload_model(model: ModelSpec) -> None:
    if model.packages:
        own_model.skeleton(model)  # imports its architecture


CATALOG = Suite(
    version=2,
    roles=Roles(control="control", scenario="base", cure="shardable", framework=accelerate.NAME),
    scenarios=tuple(SCENARIOS),
    profile=scenarios_of,
    dropped=dropped_from,
    packages=dict.fromkeys((accelerate.NAME, accelerate.TRAINER), accelerate.PACKAGES)
    | {diffusers.NAME: diffusers.PACKAGES},
    placement=_placement,
    checks=CHECKS,
    ops=OP_CHECKS,
    trial=KitTrial,
    whose_on_any_machine=_whose_on_any_machine,
    script=script,
    snippet=snippet,
    smoke_check="backward",
    warm_up_checks=("optimizer", "memory", "checkpoint"),
    warm_up_scenarios=("compile",),
    locate_model=own_model.locate,
    preload_model=_preload_model,
    inspect_model=own_model.inspect,
)
