"""A red cell as a short script, which needs only torch and the cell's library."""

import inspect
import re
import textwrap
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

from packaging.requirements import Requirement

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case, Outcome

from ..kit import models, ops
from ..kit.checks import CHECKS
from ..kit.op_checks import OP_CHECKS
from . import faults, programs
from .printing import indent, source_of
from .steps import Steps

MOST_LINES = 160
_TEMPLATE = Template(Path(__file__).with_name("script.txt").read_text(encoding="utf-8"))
_ALWAYS = ("faulthandler", "os", "sys", "tempfile", "time", "traceback", "torch")
_TRAIN = ("backward", "optimizer", "training_loop")
# In these, a short comparison would lack something that the cell's reference has.
_NO_COMPARISON = {"rank0_load", "sub_mesh", "inductor"}


def script(
    case: Case, check: str, adapter: Adapter, recipe: Recipe, seed: int, seen: Outcome | None
) -> str | None:
    """None if the fault that was `seen` has no short form."""
    if not seen:
        return None
    heading = case.cell(check)
    if check == ops.DISPATCH:
        heading += "".join(f"\n#   lacks {name}" for name in seen.metrics.get("missing", ()))
        case = replace(case, fsdp="fsdp2", order="before", scenario="single_unit", world_size=2)
    steps = Steps(case, adapter, recipe)
    if not steps.calls or steps.framework or {"diffusers", "shardable"} & {*case.scenarios}:
        return None
    if not (fault := _fault(steps, check, seen)):
        return None
    # LoRA takes many lines, and a model with blocks has a norm that can train in its place. But
    # what a library meets in FSDP1's flat shards depends on every parameter's size.
    meets_shards = (case.fsdp, case.order, seen.stage) == ("fsdp1", "after", "quantize")
    is_small = not models.block_names(steps.setup.model.build())
    for lora in (True, False) if is_small or meets_shards else (False,):
        parts = _parts(Steps(case, adapter, recipe, lora), check, seed, seen, fault)
        spaced = _TEMPLATE.substitute(parts, cell=heading)
        for text in (spaced, spaced.replace("\n\n\n", "\n\n")):
            if text.count("\n") <= MOST_LINES:
                return text
    return None


def _fault(steps: Steps, check: str, seen: Outcome) -> Any:
    case, recipe = steps.case, steps.recipe
    known = faults.BY_CHECK["op" if case.is_op else check]
    raising, has_scales = known[0], recipe.weight == "tensor" and recipe.saves_memory
    restores = check in ("checkpoint", "reshard") and steps.calls and steps.calls.restore
    if restores and seen.stage == check:  # the library saves more than the state dict
        return None
    if seen.status == "wrong":
        has_replicas = check == "memory" and steps.setup.sharding.mesh_names
        needs_the_policy = steps.setup.param_dtype and re.search("off by|codes", seen.message)
        if has_replicas or needs_the_policy or _NO_COMPARISON.intersection(case.scenarios):
            return None
        cause = seen.message.partition(": ")[0]
        fault = next((f for f in known if f and cause and f'"{cause}' in source_of(f)), None)
        if fault is faults.op_keeps_the_values and not has_scales:
            return None
        is_state = fault is faults.saves_memory and recipe.optimizer_state
        return faults.state_saves_memory if is_state else fault
    if seen.status not in ("error", "crash", "hang") or seen.stage == "import":
        return None
    if case.is_op:
        return faults.op_can_be_read if has_scales and ops.OPS[check].keeps != "shape" else raising
    needs_its_own_call = seen.stage == "reference" and check in (*_TRAIN, "state_dict")
    in_a_later_launch = check == "reshard" and seen.stage != "reference"
    if check not in (seen.stage, ops.DISPATCH) and not (needs_its_own_call or in_a_later_launch):
        return faults.forward  # it fails while the model is built
    return faults.trains if check == "memory" and recipe.optimizer_state else raising


def _parts(steps: Steps, check: str, seed: int, seen: Outcome, fault: Any) -> dict[str, object]:
    case, op = steps.case, ops.OPS.get(check)
    launches = (OP_CHECKS | CHECKS)[check].launches(case.world_size or 1)
    needs_fsdp = seen.stage != "reference" or check == ops.DISPATCH or steps.setup.param_dtype
    grouped = op.ranks > 1 if op else bool(needs_fsdp)
    lines, body = [*programs.check_lines(steps, fault, seed, grouped)], programs.body(steps, fault)
    if op:
        lines += programs.for_each_call(steps, op, seen.message, body)
    else:
        lines.append(body)
    lines += ["dist.barrier()"] if grouped else []
    check_code = "\n".join(lines)
    own = programs.with_helpers(
        steps, fault, check_code, programs.build(steps, fault, seed, grouped)
    )
    preload = _preload(steps)
    steps.imports |= {(name, "") for name in _ALWAYS}
    steps.imports |= {("torch", "multiprocessing as mp"), ("importlib.metadata", "version")}
    return {
        "imports": steps.import_lines(),
        "constants": steps.constant_line(),
        "definitions": "\n\n\n".join([*steps.definitions, *own]),
        "check": textwrap.indent(check_code, " " * 8),
        "preload": "\n".join(indent(indent(preload))),
        "launches": list(launches),
        "most_ranks": max(launches),
        "patience": 600 if "inductor" in case.scenarios else 120,
        "expected": _promise(check) if seen.status == "wrong" else "no error, crash or hang",
    }


def _promise(check: str) -> str:
    if check not in CHECKS:
        return f"{check} keeps the weight's type, and gives what it does on the dequantized weight"
    said = inspect.getdoc(inspect.getmodule(CHECKS[check].verify)) or check
    return said[0].lower() + said[1:].partition("\n")[0].rstrip(".")


def _preload(steps: Steps) -> list[str]:
    """If one of these lines raises, the script cannot tell."""
    adapter, recipe = steps.setup.adapter, steps.recipe
    packages = dict.fromkeys(Requirement(n).name for n in ("torch", *adapter.packages))
    lines = [f"import {module}  # noqa: F401" for module in adapter.modules[:1]]
    lines.append("print({})".format(", ".join(f'"{n}", version("{n}")' for n in packages)))
    if needed := recipe.cuda_capability:
        lines.append(f"assert torch.cuda.get_device_capability() >= {needed}, 'the GPU is too old'")
    if steps.calls and steps.calls.build:
        lines.append(steps.call(steps.calls.build, "device.type"))
    return lines
