"""A small Wan transformer on disk, and the plain ways to load it and give it adapters."""

import diffusers
import peft
import plain_process
import torch

from on_ranks import device
from qfsdp_matrix import shardable

diffusers.utils.logging.set_verbosity_error()
plain_process.allow_diffusers_on_a_cpu()

WAN = diffusers.WanTransformer3DModel
_SIZES = {
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 32,
    "freq_dim": 32,
    "ffn_dim": 64,
    "num_layers": 2,
    "rope_max_seq_len": 8,
}


def checkpoint(folder):
    """On ranks, each writes its own."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    if not (path := folder / f"wan-{rank}").exists():
        torch.manual_seed(0)
        WAN(**_SIZES).save_pretrained(path)
    return path


def options(kind):
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return {"quantization_config": diffusers.TorchAoConfig(Int8WeightOnlyConfig())}
    bits = {"load_in_8bit" if kind == "int8" else "load_in_4bit": True}
    return {"quantization_config": diffusers.BitsAndBytesConfig(**bits)}


def load(path, kind, dtype=torch.float32):
    """Not mapped from the file, where a weight's address would change the kernels' rounding."""
    model = WAN.from_pretrained(path, torch_dtype=dtype, **options(kind) if kind else {})
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.clone()
    shardable.disable_repacking_(model)
    return model.requires_grad_(False).to(device())


def adapted(model):
    torch.manual_seed(0)
    model.add_adapter(
        peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )
    return model


def output(model):
    with torch.no_grad():
        return plain_process.wan_output(model)
