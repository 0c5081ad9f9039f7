"""Fills a template in with a case's facts, and completes it with what its text uses."""

import inspect
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from qfsdp_matrix import Adapter, Recipe
from qfsdp_matrix.suite import Case

from .. import scenarios
from ..stacks import accelerate_scenario
from . import imports
from .copying import Copies, Module, global_names, read_module

_BUILT_IN = "qfsdp_adapters"
_OUTSIDE = Path(__file__).with_name("templates") / "outside_library.jinja"
# What a library's template may set. Its `quantize` rebinds `model`, or changes it in place.
_LIBRARY = {
    "imports": "",
    "made": "",
    "preload": "",
    "quantize": "",
    "refuses_sharded": False,
    "config": "",
    "sgd": "torch.optim.SGD",
    "adamw": "torch.optim.AdamW",
    "optimizer_options": "",
    "after_step": "",
    "dequantize": "dequantize",
    "structure": "",
    "restore": "",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["indent"] = lambda text, width=4: textwrap.indent(text, " " * width)
_TEMPLATES.filters["imports"] = imports.statements
_TEMPLATES.filters["global_names"] = global_names


def is_built_in(adapter: Adapter) -> bool:
    return type(adapter).__module__.startswith(f"{_BUILT_IN}.")


@cache
def _library_template(file: Path) -> jinja2.Template:
    return _TEMPLATES.from_string(file.read_text(encoding="utf-8"))


def facts(case: Case, adapter: Adapter, recipe: Recipe) -> dict[str, Any]:
    """What every template is told. `library` has the lines that call the adapter's library."""
    recipe = scenarios.recipe_for(case.scenarios, recipe)
    policies = {"mixed_bf16": "torch.bfloat16", "mixed_fp16": "torch.float16"}
    file = Path(inspect.getfile(type(adapter)))
    known = {
        "case": case,
        "scenarios": case.scenarios,
        "framework": accelerate_scenario.framework(case.scenarios),
        "adapter": adapter,
        "adapter_class": type(adapter).__name__,
        "adapter_module": inspect.getmodule(type(adapter)),
        "adapter_file": file,
        "recipe": recipe,
        "dtype": f"torch.{recipe.dtype}",
        "param_dtype": next((policies[name] for name in case.scenarios if name in policies), None),
    }
    template = _library_template(file.with_suffix(".jinja") if is_built_in(adapter) else _OUTSIDE)
    return known | {"library": _LIBRARY | vars(template.make_module(known))}


def render(
    name: str, known: dict[str, Any], modules: Sequence[str] = (), also_copy: Sequence[str] = ()
) -> str:
    """The text's names may come from `imports.jinja`, a built-in adapter's file, or `modules`."""
    template = _TEMPLATES.get_template(name)
    sources = [Module("imports.jinja", _TEMPLATES.get_template("imports.jinja").render(known))]
    sources += map(read_module, modules)
    if is_built_in(known["adapter"]):
        sources.append(read_module(known["adapter_module"].__name__))
    copies = Copies(("qfsdp_cases", _BUILT_IN, *also_copy))
    copies.add_for(template.render(known, copies=Copies()), sources)
    return template.render(known, copies=copies)
