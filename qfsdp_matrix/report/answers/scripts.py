"""Whole programs for people who load their model with transformers or diffusers."""

from functools import cache
from pathlib import Path

import jinja2

from qfsdp_matrix.analysis import works
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.results.ids import Case

_FOUR_BITS = ("load_in_4bit=True", "bnb_4bit_compute_dtype=torch.bfloat16")
_NF4 = (*_FOUR_BITS, 'bnb_4bit_quant_type="nf4"')
_DOUBLE, _STORAGE = "bnb_4bit_use_double_quant=True", "bnb_4bit_quant_storage=torch.bfloat16"
# Each recipe's config arguments. torchao's intx is left out: Trainer refuses it.
ARGUMENTS = {
    "bitsandbytes/nf4": _NF4,
    "bitsandbytes/nf4_double_quant": (*_NF4, _DOUBLE),
    "bitsandbytes/nf4_bf16_storage": (*_NF4, _STORAGE),
    "bitsandbytes/qlora": (*_NF4, _DOUBLE, _STORAGE),
    "bitsandbytes/fp4": (*_FOUR_BITS, 'bnb_4bit_quant_type="fp4"'),
    "bitsandbytes/int8_outliers": ("load_in_8bit=True",),
    "bitsandbytes/int8": ("load_in_8bit=True", "llm_int8_threshold=0.0"),
    "torchao/int8_weight_only": ("quantization.Int8WeightOnlyConfig()",),
    "torchao/int8_dynamic": ("quantization.Int8DynamicActivationInt8WeightConfig()",),
    "torchao/float8_weight_only": ("quantization.Float8WeightOnlyConfig()",),
    # A published checkpoint has its own config.
    **dict.fromkeys(("transformers/fp8", "transformers/mxfp4", "compressed_tensors/w4a16"), ()),
}
_COVERED = {"base", "shardable", "accelerate", "trainer", "prequantized", "mixed_bf16"}


def for_setup(each: Assessment, purpose: str, every: dict[Case, Assessment]) -> str | None:
    """It always uses `shardable`, since no such set-up is sound through transformers without."""
    case = each.case
    recipe = f"{case.backend}/{case.recipe}"
    is_wan = "diffusers" in case.scenarios and purpose == "lora"
    is_covered = {*case.scenarios} <= _COVERED | ({"diffusers"} if is_wan else set())
    fixed = each if each.is_fixed else every.get(works.in_scenario(case, each.roles.cure))
    if recipe not in ARGUMENTS or not is_covered or (is_wan and not each.is_fixed):
        return None
    is_sound = each.works_for(purpose) and fixed and fixed.works_for(purpose)
    return written(recipe, "wan" if is_wan else purpose, case.fsdp or "") if is_sound else None


@cache
def written(recipe: str, purpose: str, fsdp: str) -> str:
    name = "wan.py.jinja" if purpose == "wan" else "script.py.jinja"
    template: jinja2.Template = jinja2.Template(
        Path(__file__).with_name(name).read_text(encoding="utf-8"),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(
        library=recipe.partition("/")[0],
        arguments=ARGUMENTS[recipe],
        trains=purpose != "inference",
        fsdp1=fsdp == "fsdp1",
    )
