"""modelopt keeps its scales in submodules, and patches FSDP, so it gets processes of its own."""

import sys
from functools import partial

import shardable_sharding as sharding
from shardable_models import layer

from qfsdp_matrix import shardable

KINDS = {"fsdp1": "modelopt/int8_compressed", "fsdp2": "modelopt/int4_compressed"}


def preload():
    # Its plug-ins for these take most of its import time, and it does without them.
    sys.modules.update(dict.fromkeys(["transformers", "peft", "accelerate"]))
    import modelopt.torch.quantization  # noqa: F401


def the_quantizers_hold_nothing(folder):
    module = shardable.prepare_(layer("modelopt/int8_compressed"))
    assert not list(module.buffers())
    assert module.weight_quantizer._calibrator._calib_amax is None
    assert "TensorQuantizer" in repr(module)  # which prints a scale if it can


def rank_cases(world):
    check = sharding.train_and_save if world == 3 else sharding.load_at_another_world_size
    cases = {generation: partial(check, kind, generation) for generation, kind in KINDS.items()}
    return cases | {"the_quantizers_hold_nothing": the_quantizers_hold_nothing}
