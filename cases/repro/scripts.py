"""One cell's script."""

import ast
import sys
from dataclasses import replace
from typing import Any

import torch
from packaging.requirements import Requirement

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case

from .. import libraries, scenarios
from ..kit import building, models
from ..kit.check import Check
from ..kit.checks import CHECKS
from ..kit.library import Library
from ..kit.models import Blueprint
from ..kit.op_checks import OP_CHECKS
from ..kit.ops import Op
from ..kit.setups import Setup
from ..stacks import accelerate_scenario as accelerate
from . import launcher, outside, printing
from .folding import Known
from .shrinking import shrink
from .specializing import Program, Variable

_BUILT_IN = "qfsdp_adapters"
_LANDMARKS = ("reference", "sharded", "expect", "verify", "distance")


def is_built_in(adapter: Adapter) -> bool:
    return type(adapter).__module__.startswith(_BUILT_IN)


def program_for(adapter: Adapter, recipe: Recipe) -> Program:
    return Program(
        copied=("qfsdp_cases", _BUILT_IN, Adapter.__module__),
        settings=(launcher.Cell, Setup, Check, Library, Blueprint, Op, Adapter, Recipe),
        named={} if is_built_in(adapter) else {id(adapter): "ADAPTER@", id(recipe): "RECIPE@"},
    )


def _setup(case: Case, check: Check, library: Library, seed: int, launches: int) -> Setup:
    later: dict[str, Any] = {name: Variable(f"{name.upper()}@") for name in _at_run_time(launches)}
    setup = Setup(library, seed=seed, gradients=check.gradients, bookkeeping=False, **later)
    setup = replace(setup, under_test=_unmarked)
    if not (case.fsdp and case.order and case.world_size):
        return setup
    setup = replace(setup, fsdp=case.fsdp, order=case.order, world_size=case.world_size)
    setup = scenarios.apply(case.scenarios, setup)
    if not setup.load:
        with torch.device("meta"):
            blocks = tuple(models.blocks(setup.model.build()))
        setup = replace(setup, model=replace(setup.model, blocks=blocks))
    names = ["stand_in"] * bool(setup.param_dtype) + ["rounding"] * building.may_round(setup)
    later = {name: Variable(f"{name.upper()}@") for name in names}
    return replace(setup, **later)


def _at_run_time(launches: int) -> list[str]:
    return ["rank", "device", "folder", "loaded", *["launch"] * (launches > 1)]


def _unmarked(stage: str | None = None, shared: bool = False) -> Any:
    """In a script any exception fails the cell, whoever raised it."""


def _promise(case: Case, name: str) -> str:
    if case.is_op:
        return f"{name} keeps the weight's type, and gives what it does on the dequantized weight"
    said = sys.modules[CHECKS[name].verify.__module__].__doc__ or name
    return said[0].lower() + said[1:].partition("\n")[0].rstrip(".")


def script(case: Case, name: str, adapter: Adapter, recipe: Recipe, seed: int) -> str:
    check = (OP_CHECKS if case.is_op else CHECKS)[name]
    recipe = scenarios.recipe_for(case.scenarios, recipe)
    launches = check.launches(case.world_size or 1)
    library = libraries.library(adapter, recipe, case.fsdp, checked=False)
    setup = _setup(case, check, library, seed, len(launches))
    needs = [*adapter.packages, *recipe.packages]
    needs += accelerate.PACKAGES if accelerate.NAME in case.scenarios else ()
    cpu_too = any(scenarios.SCENARIOS[part].cpu_collectives for part in case.scenarios)
    cell = launcher.Cell(
        setup,
        check,
        launches,
        tuple(range(len(launches))),
        grouped=not case.is_op or launches != (1,),
        backend_on_gpus="cpu:gloo,cuda:nccl" if cpu_too else "nccl",
        packages=tuple(dict.fromkeys(["torch", *(Requirement(need).name for need in needs)])),
        capability=recipe.cuda_capability,
        preload=adapter.preload if type(adapter).preload is not Adapter.preload else None,
        rounds=building.may_round(setup),
        seconds=600 if "inductor" in case.scenarios else 120,
        expected=f"expected: {_promise(case, name)}",
    )
    program = program_for(adapter, recipe)
    main = program.copy_function(launcher.main, {"cell": Known(cell)})  # type: ignore[arg-type]
    # A library's import can change torch, so it counts even where nothing of it is named.
    modules = [program.imported(None, ast.alias(module)).id for module in adapter.modules]
    shrink(program.definitions, [main, *modules], _LANDMARKS)
    docstring = (
        f"{case.cell(name)}\n\nIt starts its own ranks, on GPUs if there are enough."
        " It exits 0 for a pass, 1 for a failure and 125 if it cannot tell."
    )
    own = "" if is_built_in(adapter) else outside.verbatim(adapter, recipe, launcher.CANNOT_TELL)
    return printing.text(program, main, docstring, own, launcher.CANNOT_TELL)
