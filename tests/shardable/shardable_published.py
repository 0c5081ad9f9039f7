"""Small checkpoints in the formats that people download, and the library's own float load."""

from unittest import mock

import torch
import transformers
from transformers.quantizers import AutoQuantizationConfig

from on_ranks import device
from qfsdp_adapters import compressed_tensors
from qfsdp_adapters import transformers as by_transformers

AUTO = transformers.AutoModelForCausalLM
_SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DENSE = ("fp8", "W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "NVFP4A16")
WITH_EXPERTS = ("mxfp4", "fp8+experts", "W4A16+experts", "FP8_DYNAMIC+experts")
KINDS = DENSE + WITH_EXPERTS


def _config(kind, sizes):
    if kind == "mxfp4":
        return transformers.GptOssConfig(**_EXPERTS | sizes)
    if kind.endswith("+experts"):
        return transformers.Qwen3MoeConfig(**_EXPERTS | {"moe_intermediate_size": 128} | sizes)
    return transformers.LlamaConfig(**{"attention_bias": True} | sizes)


def publish(folder, kind, seed=0, dtype=torch.bfloat16, **sizes):
    """On ranks, each writes its own."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    path = folder / f"{kind}-{seed}-{rank}"
    if not path.exists():
        torch.manual_seed(seed)
        model = AUTO.from_config(_config(kind, _SIZES | sizes), dtype=dtype)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(std=0.1)
        write = {"mxfp4": by_transformers.write_mxfp4, "fp8": by_transformers.write_fp8}
        name = kind.removesuffix("+experts")
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            if name in write:
                write[name](model, path)
            else:
                compressed_tensors.write(model, name, path)
    return path


def dequantized(path, **options):
    saved = transformers.AutoConfig.from_pretrained(path).quantization_config
    config = AutoQuantizationConfig.from_dict(saved | {"dequantize": True})
    # One expert at a time, which sums in the same order as packed experts do.
    eager = {"experts_implementation": "eager", "device_map": device()}
    return AUTO.from_pretrained(path, quantization_config=config, **eager | options)
