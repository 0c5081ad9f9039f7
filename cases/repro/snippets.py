"""The lines that set a case up in a user's own program."""

import ast
import re
from typing import Any

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case

from .. import libraries, scenarios
from ..kit.setups import Setup
from ..stacks import accelerate_scenario as accelerate
from . import outside, printing, sources, usage
from .folding import Known
from .scripts import is_built_in, program_for
from .shrinking import shrink
from .specializing import Variable

# The names that a snippet may take from the program that it is pasted into.
_YOURS = {
    "name": "is the checkpoint's name or folder",
    "model": "is your float model, in {dtype}, on this rank's device",
    "blocks": 'lists the names of its blocks, such as "model.layers.0"',
    "calibrate": "takes a model, and runs a few batches through it",
    "device": "is this rank's torch.device",
    "rank": "is this process's rank",
}


def snippet(case: Case, adapter: Adapter, recipe: Recipe) -> str:
    assert case.fsdp and case.order and case.world_size
    recipe = scenarios.recipe_for(case.scenarios, recipe)
    library = libraries.library(adapter, recipe, case.fsdp, checked=False)
    later: dict[str, Any] = {name: Variable(f"{name}@") for name in ("rank", "device")}
    setup = Setup(library, case.fsdp, case.order, case.world_size, **later)
    setup = scenarios.apply(case.scenarios, setup)
    function: Any = usage.by_hand
    given: dict[str, Any] = {"setup": setup}
    if accelerate.NAME in case.scenarios:
        from .usage_with_accelerate import with_accelerate as function

        asked = setup.load.args[0]  # type: ignore[union-attr]
        given |= {"asked": asked, "configured": library.config() is not None}
    program = program_for(adapter, recipe)
    root = program.copy_function(function, {name: Known(value) for name, value in given.items()})
    shrink(program.definitions, [root], ())
    own = "" if is_built_in(adapter) else outside.by_name(adapter, recipe)
    made = printing.listing(program, set())

    *helpers, _ = made.up_to(root)
    steps = made.definitions[root].body[:-1]
    steps += _last(made.definitions[root].body[-1])
    lines = "\n".join(map(made.code, steps))
    lines = re.sub(r"(?m)^print\('(.*)'\)$", r"# \1", lines)
    lines = re.sub(r"\n# .*:$", "", lines)  # there is nothing to do after a step
    imports = [line for top in made.imports for line in made.imports[top]]
    parts = ["\n".join([*imports, *made.constants]), own]
    parts += [made.code(made.definitions[key]) for key in helpers]
    free = {*sources.parameters(made.definitions[root]), *later}
    read = sources.loads(ast.parse("\n".join([*parts, lines])))
    key = [f"# `{name}` {what}." for name, what in _YOURS.items() if name in free and read[name]]
    if "tensor_parallel" in case.scenarios:
        key.append("# The plan splits layers named `up` and `down`: put in your own model's names.")
    body = "\n".join([*key, lines]).replace("{dtype}", recipe.dtype)
    return "\n\n".join(filter(None, [*parts, body])) + "\n"


def _last(statement: ast.Return) -> list[ast.stmt]:
    """In place of the `return`, into which the last assignments may have been folded."""
    value = statement.value
    parts: list[Any] = value.elts if isinstance(value, ast.Tuple) else [value]
    return [
        ast.Assign([ast.Name(name, ast.Store())], part, lineno=0)
        for name, part in zip(("model", "optimizer", "accelerator"), parts, strict=False)
        if not isinstance(part, ast.Name)
    ]
