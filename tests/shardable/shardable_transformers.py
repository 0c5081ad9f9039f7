"""Small transformers models on disk, and the plain ways to load, adapt and shard them."""

import os
from pathlib import Path

import peft
import torch
import transformers
from shardable_sharding import fsdp1, mesh
from torch.distributed import fsdp

from on_ranks import device
from qfsdp_matrix import shardable

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

AUTO = transformers.AutoModelForCausalLM
TOKENS = torch.arange(8)[None]
_SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
_CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True),
    "moe": lambda: transformers.Qwen3MoeConfig(
        **_SIZES, head_dim=32, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=64
    ),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2),
}
EXPERTS = [
    f"model.layers.{layer}.mlp.experts.{name}"
    for layer in range(2)
    for name in ("gate_up_proj", "down_proj")
]


def checkpoint(folder, architecture="llama", seed=0):
    """A float model's folder. On ranks, each writes its own."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    path = folder / f"{architecture}-{seed}-{rank}"
    if not path.exists():
        torch.manual_seed(seed)
        built = AUTO.from_config(_CONFIGS[architecture]())
        built.should_save_on_this_rank = lambda _: True
        built.save_pretrained(path)
    return path


def config(kind, storage=None):
    if kind == "nf4":
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_quant_storage=storage,
        )
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    if kind == "native":
        from qfsdp_matrix.native.hugging_face import NativeConfig

        return NativeConfig()
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


def load(path, kind=None, experts=False, storage=None, **options):
    """By the libraries alone."""
    options |= {"quantization_config": config(kind, storage)} if kind else {}
    model = AUTO.from_pretrained(path, device_map=device(), **options)
    if experts:
        from bitsandbytes.nn.parametrize import replace_parameter_4bit

        for key in EXPERTS:
            module, _, name = key.rpartition(".")
            replace_parameter_4bit(model.get_submodule(module), name, compress_statistics=True)
    shardable.disable_repacking_(model)
    return model


def offloaded(folder):
    """The sizes of the unlinked files in `folder` that this process has open, by inode."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    ours = [link.stat() for link in links if os.readlink(link).startswith(f"{folder}/")]
    return {status.st_ino: status.st_size for status in ours}


def adapted(model, autocast=True, **options):
    """With adapters that are not zero, so that they show in the output."""
    torch.manual_seed(0)
    settings = {"r": 2, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**settings), autocast_adapter_dtype=autocast)
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter)
    return model


def sharded(model, generation, only_blocks=False, **options):
    blocks = [m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "2Block"))]
    shardable.prepare_(model, for_fsdp1=generation == "fsdp1")
    if generation == "fsdp1":
        plain = fsdp.wrap.ModuleWrapPolicy({type(blocks[0])})
        policy = plain if only_blocks else shardable.wrap_policy(model, blocks)
        return fsdp1(model, auto_wrap_policy=policy, **options)
    for unit in (*blocks, model):
        fsdp.fully_shard(unit, mesh=mesh(), **options)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS.to(device()), use_cache=False).logits


def train(model, steps=2):
    """The losses. Every rank has the same batch, so the mean of two ranks' gradients is exact."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    losses, tokens = [], TOKENS.to(device())
    for _ in range(steps):
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
