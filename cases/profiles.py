"""The cells that each profile has for a recipe. Any other can be asked for by name."""

from fnmatch import fnmatchcase
from itertools import product

from qfsdp_matrix import Recipe
from qfsdp_matrix.suite import GENERATIONS, ORDERS, Choice

from .kit.checks import CHECKS
from .scenarios import SCENARIOS
from .stacks import accelerate_scenario

_DEFAULT = ("base", "shardable")
# In their place, for a recipe that only one library loads.
_THROUGH = {
    "transformers": ("trainer", "shardable+trainer"),
    "diffusers": ("diffusers", "diffusers+shardable"),
}
# From the libraries' own tests. `full` runs them for one recipe of each kind.
_OF_THE_LIBRARIES = ("ignored", "no_reshard", "sub_mesh")
_NOT_FOR_EACH = (
    *accelerate_scenario.SCENARIOS,
    *_OF_THE_LIBRARIES,
    *("diffusers", "inductor", "cuda_copies"),
)
_EACH = tuple(name for name in SCENARIOS if name not in _NOT_FOR_EACH)

# To keep `full` within an hour, it runs these recipes only in the default profile's scenarios,
_NARROW = (
    "bitsandbytes/qlora bitsandbytes/int8_outliers */adamw_* */mxfp* quanto/* hqq/*"
    " torchao/float8_rowwise_training torchao/int8_mixed_precision torchao/bitnet_training"
    " torchao/nvfp4 torchao/int4_tile_packed transformers/*"
    " compressed_tensors/* gptq/* awq/* diffusers/*"
    " modelopt/fp8_per_channel modelopt/fp8_blockwise modelopt/w4a8_awq"
)
# and adds these scenarios for the recipes with which people really use them.
_POPULAR = "bitsandbytes/qlora bitsandbytes/int8_outliers bitsandbytes/nf4 torchao/int8_weight_only"
_FP8 = "transformers/fp8"
_PUBLISHED = "transformers/* compressed_tensors/* gptq/* awq/*"
_PUBLISHED_EXPERTS = f"{_FP8} compressed_tensors/w4a16"
_IN_BF16 = "transformers/* compressed_tensors/w4a16"
_WITH_DORA = "bitsandbytes/nf4 torchao/int8_weight_only"
_IN_16_BIT_FLOATS = "bitsandbytes/qlora bitsandbytes/nf4_bf16_storage"
_WITH_EXPERTS = "bitsandbytes/nf4 bitsandbytes/nf4_experts"
_SHARDED = "control/* native/int8 native/fp8_training torchao/float8_all_gather"
_ADDED = {
    "mixed_bf16": f"{_FP8} bitsandbytes/qlora torchao/float8_rowwise_training",
    "mixed_bf16+shardable": _FP8,
    "mixed_bf16+trainer": f"{_IN_BF16} control/float_lora",
    "mixed_bf16+shardable+trainer": _IN_BF16,
    "diffusers": f"{_POPULAR} diffusers/* control/float_lora",
    "diffusers+shardable": f"{_POPULAR} diffusers/*",
    "mixed_fp16": "bitsandbytes/qlora",
    "mixed_dtypes": "bitsandbytes/qlora",
    "uneven": "*/adamw_*",
    "transformer": "bitsandbytes/nf4_embedding",
    "ignored": "bitsandbytes/nf4 bitsandbytes/int8 torchao/int8_weight_only control/float_lora",
    "no_reshard": f"{_SHARDED} bitsandbytes/nf4 torchao/nf4 modelopt/fp8",
    "sub_mesh": _SHARDED,
    "accelerate": f"{_POPULAR} control/* native/int8 torchao/float8_training modelopt/fp8",
    "accelerate+shardable": _POPULAR,
    "accelerate+dora": f"{_WITH_DORA} control/float_lora",
    "accelerate+dora+shardable": _WITH_DORA,
    "accelerate+dora+flat_params+shardable": "bitsandbytes/nf4",
    "accelerate+fused_experts": f"{_WITH_EXPERTS} control/*",
    "accelerate+fused_experts+shardable": _WITH_EXPERTS,
    "trainer": f"{_POPULAR} {_PUBLISHED} control/*",
    "shardable+trainer": f"{_POPULAR} {_PUBLISHED}",
    "dora+shardable+trainer": "bitsandbytes/nf4",
    "fused_experts+trainer": _PUBLISHED_EXPERTS,
    "fused_experts+shardable+trainer": f"{_PUBLISHED_EXPERTS} bitsandbytes/nf4_experts",
    "accelerate+mixed_dtypes": "bitsandbytes/qlora control/float_lora",
    "accelerate+prequantized": "bitsandbytes/qlora",
    "accelerate+rank0_load": "bitsandbytes/qlora",
    "rank0_load+shardable": _POPULAR,
    "accelerate+rank0_load+shardable": _POPULAR,
    "accelerate+mixed_bf16+mixed_dtypes+recompute+shardable+tied": "bitsandbytes/qlora",
    "mixed_bf16+recompute+shardable": _POPULAR,
    "cuda_copies": f"{_IN_16_BIT_FLOATS} control/*",
    "cuda_copies+shardable": _IN_16_BIT_FLOATS,
    "accelerate+cuda_copies": "bitsandbytes/qlora",
    "accelerate+cuda_copies+shardable": "bitsandbytes/qlora",
    "mixed_dtypes+shardable": "bitsandbytes/qlora",
}

# These differ from another recipe in their format alone, or in how they calibrate. `full` gives
# them the checks of many steps only in the default profile's scenarios and in `mixed_bf16`.
_VARIANTS = (
    "modelopt/int8_* modelopt/int4_* modelopt/fp8* modelopt/nvfp4 native/fp8 native/int8_training"
    " bitsandbytes/nf4_double_quant bitsandbytes/fp4 torchao/qat torchao/intx_weight_only"
)
_LONG_CHECKS = ("training_loop", "resume", "adapter_resume")

# `quick` takes a backend's first recipe that it has scenarios for. Of bitsandbytes that is nf4,
# whose silent fault and cure it shows with every check. The others leave these checks out.
_NOT_QUICK, _WHOLE_IN_QUICK = "bitsandbytes/int8", "bitsandbytes/nf4"
_SLOWER_CHECKS = (*_LONG_CHECKS, "optimizer", "checkpoint", "reshard")

# These are for the op cells, which tell granularities apart. No profile shards them.
_ONLY_OPS = "torchao/*_per_group torchao/*_per_tensor"

# `pr` runs every recipe as most people do: quantized, and then sharded by FSDP2.
_FOR_WEIGHTS = ("forward", "backward", "memory", "state_dict", "checkpoint")
_FOR_OPTIMIZERS = ("optimizer", "memory", "resume")
# It has FSDP1 and the other order where they work, and where the sweep has seen a release change
# them. An adapter that is not built in gets both.
_BUILT_IN = "torchao/* bitsandbytes/* modelopt/* quanto/* hqq/*"
_ALSO_IN_A_PULL_REQUEST = {
    ("fsdp1", "before"): (
        "bitsandbytes/nf4_bf16_storage bitsandbytes/qlora bitsandbytes/adamw_8bit hqq/*"
        " torchao/float8_training torchao/qat modelopt/int8 modelopt/fp8 modelopt/int4_awq"
    ),
    ("fsdp1", "after"): "bitsandbytes/nf4_bf16_storage",
    ("fsdp2", "after"): (
        "torchao/float8_all_gather modelopt/int8* modelopt/int4_* modelopt/fp8"
        " modelopt/fp8_compressed"
    ),
}
_ELSEWHERE = ("forward", "backward", "state_dict")
# Uneven shards matter where a tensor or a quantizer pads, or works in blocks.
_EVEN_ONLY = (
    "modelopt/int8_smoothquant modelopt/fp8_* modelopt/*awq torchao/int8_dynamic torchao/qat"
    " torchao/float8_training torchao/float8_rowwise_training"
    " bitsandbytes/fp4 bitsandbytes/nf4_* bitsandbytes/int8_outliers"
)


def _among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _all_but(*left_out: str) -> list[Choice]:
    return list(product(GENERATIONS, ORDERS, [c for c in CHECKS if c not in left_out]))


def _in_a_pull_request(name: str, recipe: Recipe) -> dict[str, list[Choice]]:
    checks = _FOR_OPTIMIZERS if recipe.optimizer_state else _FOR_WEIGHTS
    usual = [("fsdp2", "before", check) for check in checks]
    elsewhere = checks if recipe.optimizer_state else _ELSEWHERE
    if recipe.stack:
        return dict.fromkeys(_THROUGH[recipe.stack], usual)
    if recipe.embeddings:
        return {"transformer": [(fsdp, "before", "forward") for fsdp in GENERATIONS]}
    others = [
        (*where, check)
        for where, recipes in _ALSO_IN_A_PULL_REQUEST.items()
        for check in elsewhere
        if _among(name, recipes) or not _among(name, _BUILT_IN)
    ]
    uneven = [] if _among(name, _EVEN_ONLY) else usual[:1]
    return {"base": usual + others, "uneven": uneven}


def scenarios_of(profile: str, backend: str, recipe: Recipe) -> dict[str, list[Choice]]:
    """`any` is where patterns are looked up last, and no user's profile."""
    name = f"{backend}/{recipe.name}"
    if profile == "any":
        return dict.fromkeys((*_EACH, *_ADDED, "inductor"), _all_but())
    if _among(name, _ONLY_OPS):
        return {}
    usual = _THROUGH.get(recipe.stack or "", _DEFAULT)
    if profile == "quick":
        skipped = () if name == _WHOLE_IN_QUICK else _SLOWER_CHECKS
        return {} if name == _NOT_QUICK else dict.fromkeys(usual, _all_but(*skipped))
    if profile == "pr":
        return _in_a_pull_request(name, recipe)
    if profile != "full":
        return dict.fromkeys(usual if profile == "default" else usual[:1], _all_but())
    left_out = _LONG_CHECKS if _among(name, _VARIANTS) else ()
    each = _DEFAULT if _among(name, _NARROW) else _EACH
    added = (scenario for scenario, recipes in _ADDED.items() if _among(name, recipes))
    chosen = {
        s: _all_but() if s in (*_DEFAULT, "mixed_bf16") else _all_but(*left_out) for s in each
    }
    return chosen | dict.fromkeys(added, _all_but())


def dropped_from(profile: str, backend: str, recipe: Recipe) -> list[str]:
    """`pr` once had three checks of `base`, under both generations and in both orders."""
    if profile != "pr":
        return []
    kept = scenarios_of(profile, backend, recipe).get("base", [])
    return [
        f"{backend}/{recipe.name}/{fsdp}/{order}/base/*/{check}"
        for fsdp, order, check in product(
            GENERATIONS, ORDERS, ("forward", "backward", "state_dict")
        )
        if (fsdp, order, check) not in kept
    ]
