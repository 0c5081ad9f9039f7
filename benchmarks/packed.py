"""LoRA on a published checkpoint under `fix`, on two FSDP2 ranks.

    python benchmarks/packed.py [--only FORMAT ...] [--width N] [--depth N] [--rounds N]

For each format it prints three ratios, and exits 1 if one misses its target:

- held: the bytes of a rank's parameters, over half of the file's.
- peak: those bytes and the most that torch allocates in a step, over the whole file's. The model
  is deep and in the file's dtype, and the step has 16 tokens, so that the weights decide it.
- time: the processor time of a step of 2,048 tokens, over the dequantized model's. The model has
  one block, in float32, since a processor without bfloat16 would hide the decoding in its matmuls.
  A token goes to 4 of 32 experts, as in gpt-oss-20b.

Needs transformers, peft and compressed-tensors.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from torch.distributed.fsdp import fully_shard
from transformers.quantizers import AutoQuantizationConfig

from qfsdp_adapters import compressed_tensors
from qfsdp_adapters.transformers import write_fp8, write_mxfp4
from qfsdp_matrix import shardable

AUTO = transformers.AutoModelForCausalLM
FORMATS = ("fp8", "fp8-experts", "mxfp4", "W4A16", "W8A8", "FP8_DYNAMIC", "NVFP4A16")
TARGETS = {"held": 1.05, "peak": 1.0, "time": 1.3}


def write(name: str, folder: Path, width: int, depth: int) -> None:
    sizes = {"vocab_size": 256, "hidden_size": width, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": 2, "head_dim": 64}
    experts = {"num_local_experts": 32, "num_experts_per_tok": 4}
    if name == "mxfp4":
        config = transformers.GptOssConfig(**sizes, **experts, intermediate_size=width)
    elif name == "fp8-experts":
        config = transformers.Qwen3MoeConfig(**sizes, **experts, moe_intermediate_size=width // 2)
    else:
        config = transformers.LlamaConfig(**sizes, intermediate_size=3 * width)
    model = AUTO.from_config(config, dtype=torch.bfloat16)
    if name.startswith("fp8"):
        write_fp8(model, folder)
    elif name == "mxfp4":
        write_mxfp4(model, folder)
    else:
        compressed_tensors.write(model, name, folder)


def sharded(folder: Path, dequantize: bool = False, **options: Any) -> Any:
    if dequantize:
        saved = transformers.AutoConfig.from_pretrained(folder).quantization_config
        config = AutoQuantizationConfig.from_dict(saved | {"dequantize": True})
        options["quantization_config"] = config
    model = AUTO.from_pretrained(folder, **options)
    blocks = model.model.layers
    adapters = peft.LoraConfig(r=1, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, adapters).train()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def step(model: Any, *shape: int) -> float:
    """The processor time that it took."""
    tokens, started = torch.randint(256, shape), time.process_time()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return time.process_time() - started


def most_allocated(model: Any) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, 1, 16)
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def run_rank(rank: int, folder: Path, name: str, rounds: int) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    shardable.enable()
    size = sum(file.stat().st_size for file in (folder / "deep").glob("*.safetensors"))
    deep = sharded(folder / "deep")
    held = sum(parameter.to_local().nbytes for parameter in deep.parameters())
    peak = held + most_allocated(deep)

    both = [sharded(folder / "wide", floats, dtype=torch.float32) for floats in (False, True)]
    times = [[step(model, 8, 256) for model in both] for _ in range(rounds)]
    packed, floats = map(min, zip(*times, strict=True))

    ratios = torch.tensor([2 * held / size, peak / size, packed / floats])
    dist.all_reduce(ratios, dist.ReduceOp.MAX)
    found = dict(zip(TARGETS, ratios.tolist(), strict=True))
    missed = [what for what, ratio in found.items() if ratio > TARGETS[what]]
    if rank == 0:
        said = (
            f"{what} {ratio:.2f}{' MISSED' * (what in missed)}" for what, ratio in found.items()
        )
        print(f"{name:<12} {', '.join(said)}", flush=True)
    if missed:
        (folder.parent / "missed").touch()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure LoRA on packed checkpoints.")
    parser.add_argument("--only", choices=FORMATS, nargs="+", default=FORMATS)
    parser.add_argument("--width", type=int, default=1024, help="of the model that is timed")
    parser.add_argument("--depth", type=int, default=32, help="of the one whose memory is measured")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    transformers.logging.disable_progress_bar()
    mp.set_forkserver_preload(["__main__"])

    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            folder, has_experts = Path(scratch, name), name in ("fp8-experts", "mxfp4")
            write(name, folder / "deep", 256 if has_experts else 640, options.depth)
            write(name, folder / "wide", options.width, 1)
            arguments = folder, name, options.rounds
            mp.start_processes(run_rank, arguments, 2, start_method="forkserver")
        sys.exit(Path(scratch, "missed").exists())


if __name__ == "__main__":
    main()
