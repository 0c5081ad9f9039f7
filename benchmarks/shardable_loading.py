"""A rank's own memory while `shardable.from_pretrained` loads a model and FSDP shards it.

    python benchmarks/shardable_loading.py [--ranks 2 4] [--depth N] [--width N] [--only NAME ...]

The limit is the rank's share of the quantized bytes, the float parts, and two blocks as the
checkpoint has them. Prints each peak over that limit and over the whole quantized model, and exits
1 if one is past the limit. A peak is the rise of anonymous and shared memory, sampled every
millisecond, on the worst rank. Needs Linux, transformers, peft, bitsandbytes and torchao.
"""

import argparse
import gc
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torchao.quantization import Int8WeightOnlyConfig

from qfsdp_matrix import shardable

AUTO = transformers.AutoModelForCausalLM


class Job(NamedTuple):
    checkpoint: str
    library: str | None
    fsdp1: bool = False
    unaided: bool = False
    dora: bool = False


JOBS = {
    "nf4-dora": Job("llama", "nf4", dora=True),
    "nf4-saved": Job("llama-nf4", None),
    "nf4-experts": Job("moe", "nf4"),
    "torchao": Job("llama", "torchao"),
    "torchao-fsdp1": Job("llama", "torchao", fsdp1=True),
    "torchao-unaided": Job("llama", "torchao", unaided=True),
}


def quantization(library: str | None) -> dict[str, Any]:
    if library == "torchao":
        return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return {"quantization_config": four_bits} if library else {}


def write_checkpoints(folder: Path, jobs: list[str], depth: int, width: int) -> None:
    sizes = {"vocab_size": 1024, "hidden_size": width, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": width // 4}
    configs = {
        "llama": transformers.LlamaConfig(**sizes, intermediate_size=2 * width),
        "moe": transformers.Qwen3MoeConfig(
            **sizes, num_experts=8, moe_intermediate_size=width // 4
        ),
    }
    needed = {JOBS[name].checkpoint for name in jobs}
    for name in {checkpoint.partition("-")[0] for checkpoint in needed}:
        AUTO.from_config(configs[name], dtype=torch.bfloat16).save_pretrained(folder / name)
    if "llama-nf4" in needed:
        quantized = AUTO.from_pretrained(folder / "llama", **quantization("nf4"))
        quantized.save_pretrained(folder / "llama-nf4")


def own_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def peak(work: Callable[[], Any]) -> tuple[int, Any]:
    gc.collect()
    samples, done = [own_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(own_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0], result


def load_and_shard(job: Job, folder: Path) -> tuple[Any, int, int]:
    """The sharded model, its quantized bytes, and its float bytes."""
    path, options = folder / job.checkpoint, quantization(job.library)
    if job.unaided:
        model = shardable.prepare_(AUTO.from_pretrained(path, **options))
    else:
        options |= {"for_fsdp1": job.fsdp1, "quantize_experts": job.checkpoint == "moe"}
        model = shardable.from_pretrained(AUTO, path, **options)
    blocks = model.model.layers
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], use_dora=job.dora)
    model = peft.get_peft_model(model, adapters)
    quantized = sum(p.nbytes for name, p in model.named_parameters() if ".shardable." in name)
    floats = sum(p.nbytes for p in model.parameters()) - quantized
    if job.fsdp1:
        policy, cpu = shardable.wrap_policy(model, blocks), torch.device("cpu")
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*blocks, model):
            fully_shard(unit, mesh=mesh)
    return model, quantized, floats


def run_rank(rank: int, world: int, name: str, folder: Path, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    store = f"file://{folder}/store-{name}-{world}"
    dist.init_process_group("gloo", store, rank=rank, world_size=world)
    job = JOBS[name]
    load_and_shard(job, folder / "small")  # loads the code, which takes memory too
    rise, (model, quantized, floats) = peak(partial(load_and_shard, job, folder))
    merged = folder / f"merged-{name}-{world}"
    saving, _ = peak(partial(shardable.save_pretrained, model, merged, merge=True))
    rises = torch.tensor([rise, saving])
    dist.all_reduce(rises, dist.ReduceOp.MAX)
    rise, saving = rises.tolist()

    float_model = (folder / job.checkpoint.partition("-")[0] / "model.safetensors").stat().st_size
    limit = quantized / world + floats + 2 * (float_model - floats) / options.depth
    missed = rise > limit and not job.unaided
    if rank == 0:
        print(
            f"{name:<16} {world} ranks: peak / limit {rise / limit:.2f}{' MISSED' * missed}, "
            f"peak / model {rise / quantized:.2f} ({quantized / 2**20:.0f} MiB), "
            f"saving merged / float model {saving / float_model:.2f}",
            flush=True,
        )
    if missed:
        (folder / "missed").touch()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the memory of shardable.from_pretrained.")
    parser.add_argument("--only", choices=JOBS, nargs="+", default=list(JOBS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--depth", type=int, default=32)
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    transformers.logging.disable_progress_bar()
    mp.set_forkserver_preload(["__main__"])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_checkpoints(folder / "small", options.only, 1, 128)
        write_checkpoints(folder, options.only, options.depth, options.width)
        for name in options.only:
            for world in options.ranks:
                arguments = world, name, folder, options
                mp.start_processes(run_rank, arguments, world, start_method="forkserver")
        sys.exit((folder / "missed").exists())


if __name__ == "__main__":
    main()
