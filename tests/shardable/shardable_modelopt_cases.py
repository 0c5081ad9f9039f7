"""modelopt keeps its scales in submodules, and patches FSDP, so it gets processes of its own."""

import contextlib
import sys
from functools import partial

import shardable_sharding as sharding
import torch
from shardable_models import assert_same, batch, layer, model
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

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


def _fp8_with_its_gpu_kernel(seed):
    """modelopt's own function for GPUs, around a multiplication that a CPU can do."""
    from modelopt.torch.quantization.backends import fp8_per_tensor_gemm as kernel

    def multiply(x, codes, scale_a, scale_b, bias):
        rounded = (x / scale_a).clamp(-448, 448).to(codes.dtype).float() * scale_a
        return rounded @ (codes.float() * scale_b).T

    kernel._fp8_gemm_impl, torch.cuda.nvtx.range = multiply, contextlib.nullcontext
    built = model("modelopt/fp8_compressed", seed)
    for block in built:
        block.base._real_quant_gemm_impl = kernel.Fp8PerTensorLinear.apply
    return built


def a_gpu_kernels_cached_scales_do_not_outlast_a_load(generation, folder):
    used, expected = _fp8_with_its_gpu_kernel(0), _fp8_with_its_gpu_kernel(1)(batch())
    used(batch())
    assert hasattr(used[0].base, "_scale_b")
    used, new = (sharding.shard(m, generation) for m in (used, _fp8_with_its_gpu_kernel(1)))
    used(batch())
    set_model_state_dict(used, get_model_state_dict(new))  # so their keys are the same, too
    assert_same(used(batch()), expected)


def float_weights_are_the_librarys(folder):
    module = shardable.prepare_(layer("modelopt/int4_compressed"))
    floats = dict(shardable.float_weights(module))
    torch.testing.assert_close(torch.nn.functional.linear(batch(), **floats), module(batch()))


def rank_cases(world):
    check = sharding.train_and_save if world == 3 else sharding.load_at_another_world_size
    cases = {generation: partial(check, kind, generation) for generation, kind in KINDS.items()}
    if world == 3:
        return cases
    cases |= sharding.stored_checkpoints(["modelopt/int4_compressed", "modelopt/fp8_compressed"])
    cached = a_gpu_kernels_cached_scales_do_not_outlast_a_load
    cases |= {f"cached-{generation}": partial(cached, generation) for generation in KINDS}
    alone = the_quantizers_hold_nothing, float_weights_are_the_librarys
    return cases | {case.__name__: case for case in alone}
