"""A red cell as a short script, which needs only torch and the cell's library."""

import inspect
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from string import Template
from typing import Any

from packaging.requirements import Requirement

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case, Outcome

from ..kit import models, ops
from ..kit.checks import CHECKS
from ..kit.op_checks import OP_CHECKS
from ..kit.setups import needs
from . import faults, programs
from .printing import indent, is_ours, source_of
from .steps import STACKS, Steps

MOST_LINES = 160
_TEMPLATE = Template(Path(__file__).with_name("script.txt").read_text(encoding="utf-8"))
_ALSO_WITHOUT_FSDP = ("backward", "optimizer", "training_loop", "state_dict")
_ONLY_LORA_TRAINS = {"single_unit", "odd_dims", "flat_params"}
# In these, a short comparison would lack something that the cell's reference has.
_NO_COMPARISON = {"rank0_load", "sub_mesh", "inductor"}


def script(
    case: Case, check: str, adapter: Adapter, recipe: Recipe, seed: int, seen: Outcome | None
) -> str | None:
    """None if the fault that was `seen` has no short form."""
    if not seen or not is_ours(adapter) or {*STACKS, "shardable"} & {*case.scenarios}:
        return None
    heading = [case.cell(check), *(f"  lacks {name}" for name in seen.metrics.get("missing", ()))]
    heading.append("Exits 0 if this fault is gone, 1 if it is not, and 125 if it cannot tell.")
    if check == ops.DISPATCH:
        case = replace(case, fsdp="fsdp2", order="before", scenario="single_unit", world_size=2)
    steps = Steps(case, adapter, recipe)
    if not (fault := _fault(steps, check, seen)):
        return None
    # LoRA takes many lines, and a model with blocks has a norm that can train in its place. But
    # what a library meets in FSDP1's flat shards depends on every parameter's size.
    meets_shards = (case.fsdp, case.order, seen.stage) == ("fsdp1", "after", "quantize")
    is_small = not models.block_names(steps.setup.model.build())
    must_train = "step" in needs(fault) and _ONLY_LORA_TRAINS & {*case.scenarios}
    for lora in [True] if must_train else [True, False] if is_small or meets_shards else [False]:
        code = _program(Steps(case, adapter, recipe, lora), check, seed, seen, fault)
        spaced = "".join(f"# {line}\n" for line in heading) + code
        for text in (spaced, spaced.replace("\n\n\n", "\n\n")):
            if text.count("\n") <= MOST_LINES:
                return text
    return None


def _fault(steps: Steps, check: str, seen: Outcome) -> Any:
    is_state = check == "memory" and steps.recipe.optimizer_state
    name = "op" if check in ops.OPS else "state_memory" if is_state else check
    saves_its_structure = steps.calls and steps.calls.restore
    if check in ("checkpoint", "reshard") and seen.stage == check and saves_its_structure:
        return None
    if seen.status == "wrong":
        has_replicas = check == "memory" and steps.setup.sharding.mesh_names
        is_cast = steps.setup.param_dtype and any(w in seen.message for w in ("off by", "codes"))
        if has_replicas or is_cast or _NO_COMPARISON & {*steps.case.scenarios}:
            return None
        cause = seen.message.partition(": ")[0]
        own = (fault for key, fault in vars(faults).items() if key.startswith(name))
        return next((fault for fault in own if cause and f'"{cause}' in source_of(fault)), None)
    if seen.status not in ("error", "crash", "hang") or seen.stage == "import":
        return None
    needs_its_own_call = seen.stage == "reference" and check in _ALSO_WITHOUT_FSDP
    in_a_later_launch = check == "reshard" and seen.stage != "reference"
    if seen.stage == check or check in OP_CHECKS or needs_its_own_call or in_a_later_launch:
        return vars(faults).get(name)
    return faults.forward  # it fails while the model is built


def _program(steps: Steps, check: str, seed: int, seen: Outcome, fault: Any) -> str:
    programs.define_helpers(steps, fault)
    promise = f"{check} keeps the weight's type, and gives what it does on the dequantized weight"
    if op := ops.OPS.get(check):
        lines = programs.on_a_weight(steps, fault, op, seen.message)
    else:
        sharded = seen.stage != "reference" or check == ops.DISPATCH or steps.setup.param_dtype
        lines = programs.on_a_model(steps, fault, seed, bool(sharded))
    if check in CHECKS:
        said = str(inspect.getdoc(inspect.getmodule(CHECKS[check].verify))).splitlines()[0]
        promise = said[0].lower() + said[1:].rstrip(".")
    launches = (OP_CHECKS | CHECKS)[check].launches(steps.case.world_size or 1)
    code = _TEMPLATE.substitute(
        check="\n".join(indent(*indent(*lines))),
        preload="\n".join(indent(*indent(*_preload(steps)))),
        launches=list(launches),
        most_ranks=max(launches),
        patience=600 if "inductor" in steps.case.scenarios else 120,
        expected=promise if seen.status == "wrong" else "no error, crash or hang",
    )
    return steps.program(code, given=["device"])


def _preload(steps: Steps) -> list[str]:
    """If one of these lines raises, the script cannot tell."""
    adapter, read = steps.setup.adapter, steps.value(version)
    packages = dict.fromkeys(Requirement(n).name for n in ("torch", *adapter.packages))
    lines = [f"import {module}  # noqa: F401" for module in adapter.modules[:1]]
    lines.append("print({})".format(", ".join(f'"{n}", {read}("{n}")' for n in packages)))
    if needed := steps.recipe.cuda_capability:
        lines.append(f"assert torch.cuda.get_device_capability() >= {needed}, 'the GPU is too old'")
    if steps.calls and steps.calls.build:
        lines.append(steps.call(steps.calls.build, "device.type"))
    return lines
