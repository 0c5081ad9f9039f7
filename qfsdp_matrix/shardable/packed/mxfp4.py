"""gpt-oss's experts, in MXFP4. transformers' kernels for them have no backward."""

from typing import Any

import torch
from torch import Tensor, nn

from ..objects import is_a
from .tensor import Stored, fold_, one_expert_at_a_time_

_PROJECTIONS = ("gate_up_proj", "down_proj")
_BLOCK = 32  # weights that share a scale, two to a byte
_CODE_OF_ONE, _SCALE_OF_ONE = 2, 127


def _decode(stored: Stored) -> Tensor:
    """The library's function is slow, so it decodes each possible byte once, to be looked up."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = stored["weight_blocks"], stored["weight_scales"]
    every_byte = torch.arange(256, dtype=torch.uint8, device=blocks.device).view(1, 1, 256)

    def decoded(codes: Tensor, exponents: Tensor) -> Tensor:
        both: Tensor = convert_moe_packed_tensors(codes[..., None], exponents, dtype=torch.float32)
        return both.view(256, 2)

    pairs = decoded(every_byte, torch.full_like(every_byte, _SCALE_OF_ONE))
    factors = decoded(torch.full_like(every_byte, _CODE_OF_ONE), every_byte)[:, 0]
    # The float weight has its inputs along the rows, and bytes are quicker to transpose.
    codes = blocks.permute(1, 2, 0).contiguous().int()
    low, high = (half.index_select(0, codes.flatten()).view(codes.shape) for half in pairs.T)
    values = torch.stack([low, high], dim=2).mul_(factors[scales.T.int()][:, None, None])
    return values.flatten(0, 2)


def expect_(experts: Any) -> None:
    """Before loading: give the float module the file's tensors in place of its weights."""
    for name in _PROJECTIONS:
        count, inputs, outputs = getattr(experts, name).shape
        delattr(experts, name)
        scales = (count, outputs, inputs // _BLOCK)
        for key, shape in (f"{name}_scales", scales), (f"{name}_blocks", (*scales, _BLOCK // 2)):
            empty = torch.empty(shape, dtype=torch.uint8, device="meta")
            experts.register_parameter(key, nn.Parameter(empty, requires_grad=False))
    experts._is_hf_initialized = True  # or transformers would look for the float weights


def is_expected(module: Any) -> bool:
    return hasattr(module, "down_proj_blocks")


def pack_(experts: Any, dtype: torch.dtype) -> None:
    for name in _PROJECTIONS:
        count, outputs, blocks = getattr(experts, f"{name}_scales").shape
        keys = [f"{name}_blocks", f"{name}_scales"]
        fold_(experts, name, keys, _decode, (count, blocks * _BLOCK, outputs), dtype)
    one_expert_at_a_time_(experts)


def is_swizzled(module: Any) -> bool:
    """Whether it is a block's MLP as a GPU loads it, with its weights in Triton's objects."""
    return is_a(module, "transformers", "Mxfp4GptOssMLP")


def unswizzle_(mlp: Any) -> None:
    from transformers.integrations.mxfp4 import Mxfp4ReverseDeserialize
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

    old, dtype = mlp.experts, mlp.router.weight.dtype
    config = gpt_oss.GptOssConfig(
        num_local_experts=old.num_experts,
        hidden_size=old.hidden_size,
        intermediate_size=old.intermediate_size,
        swiglu_limit=old.limit,
    )
    with torch.device("meta"):
        experts = gpt_oss.GptOssExperts(config)
    for name in _PROJECTIONS:
        delattr(experts, name)
        bias = getattr(old, f"{name}_bias")
        setattr(experts, f"{name}_bias", nn.Parameter(bias.to(dtype), bias.requires_grad))
        reverse = Mxfp4ReverseDeserialize(None)
        for key, tensor in reverse.convert({}, mlp, f"experts.{name}_blocks").items():
            stored = nn.Parameter(tensor.contiguous(), requires_grad=False)
            experts.register_parameter(key.removeprefix("experts."), stored)
    pack_(experts, dtype)
    mlp.experts, mlp.__class__ = experts.train(mlp.training), gpt_oss.GptOssMLP
