"""The scenarios in which each profile runs a recipe. Any other can be asked for by name."""

from fnmatch import fnmatchcase

from .kit.checks import CHECKS
from .scenarios import SCENARIOS
from .stacks import accelerate_scenario

_DEFAULT = ("base", "shardable")
_NOT_FOR_EACH = (*accelerate_scenario.SCENARIOS, "inductor", "cuda_copies")
_EACH = tuple(name for name in SCENARIOS if name not in _NOT_FOR_EACH)

# To keep `full` within an hour, it runs these recipes only in the default profile's scenarios,
_NARROW = (
    "bitsandbytes/qlora bitsandbytes/int8_outliers */adamw_8bit */mxfp* quanto/* hqq/*"
    " torchao/float8_rowwise_training torchao/int8_mixed_precision torchao/bitnet_training"
    " torchao/nvfp4 torchao/int4_tile_packed"
    " modelopt/fp8_per_channel modelopt/fp8_blockwise modelopt/w4a8_awq"
)
# and adds these scenarios for the recipes with which people really use them.
_POPULAR = "bitsandbytes/qlora bitsandbytes/int8_outliers bitsandbytes/nf4 torchao/int8_weight_only"
_WITH_DORA = "bitsandbytes/nf4 torchao/int8_weight_only"
_IN_16_BIT_FLOATS = "bitsandbytes/qlora bitsandbytes/nf4_bf16_storage"
_WITH_EXPERTS = "bitsandbytes/nf4 bitsandbytes/nf4_experts"
_ADDED = {
    "mixed_bf16": "bitsandbytes/qlora torchao/float8_rowwise_training",
    "mixed_fp16": "bitsandbytes/qlora",
    "mixed_dtypes": "bitsandbytes/qlora",
    "uneven": "*/adamw_8bit",
    "accelerate": f"{_POPULAR} control/* native/int8 torchao/float8_training modelopt/fp8",
    "accelerate+shardable": _POPULAR,
    "accelerate+dora": f"{_WITH_DORA} control/float_lora",
    "accelerate+dora+shardable": _WITH_DORA,
    "accelerate+dora+flat_params+shardable": "bitsandbytes/nf4",
    "accelerate+fused_experts": f"{_WITH_EXPERTS} control/*",
    "accelerate+fused_experts+shardable": _WITH_EXPERTS,
    "trainer": f"{_POPULAR} control/*",
    "shardable+trainer": _POPULAR,
    "dora+shardable+trainer": "bitsandbytes/nf4",
    "fused_experts+shardable+trainer": "bitsandbytes/nf4_experts",
    "accelerate+mixed_dtypes": "bitsandbytes/qlora control/float_lora",
    "accelerate+prequantized": "bitsandbytes/qlora",
    "accelerate+rank0_load": "bitsandbytes/qlora",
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

# Between them, these show every change from one release to the next that the sweep has recorded.
_IN_A_PULL_REQUEST = ("forward", "backward", "state_dict")


def _among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def scenarios_of(profile: str, name: str) -> dict[str, tuple[str, ...]]:
    """For `BACKEND/RECIPE`, each with the checks to leave out.

    `any` is where patterns are looked up last, and no user's profile.
    """
    if profile == "any":
        return dict.fromkeys((*_EACH, *_ADDED, "inductor"), ())
    if profile == "quick":
        skipped = () if name == _WHOLE_IN_QUICK else _SLOWER_CHECKS
        return {} if name == _NOT_QUICK else dict.fromkeys(_DEFAULT, skipped)
    if profile == "pr":
        return {"base": tuple(check for check in CHECKS if check not in _IN_A_PULL_REQUEST)}
    if profile != "full":
        return dict.fromkeys(_DEFAULT if profile == "default" else _DEFAULT[:1], ())
    left_out = _LONG_CHECKS if _among(name, _VARIANTS) else ()
    each = _DEFAULT if _among(name, _NARROW) else _EACH
    added = (scenario for scenario, recipes in _ADDED.items() if _among(name, recipes))
    chosen = {s: () if s in (*_DEFAULT, "mixed_bf16") else left_out for s in each}
    return chosen | dict.fromkeys(added, ())
