"""What `audit` costs a job: a watched step against a later one, and memory beyond the job's own.

    python benchmarks/audit.py [--layers N ...] [--tokens N]

The job trains LoRA under FSDP2 on two ranks, on SmolLM2-135M's architecture with nf4 weights, at
its own 30 layers and at 300. A time is the CPU time of a step. Each watched step is set against the
same step of a run that is not watched, and so are the later ones. Exits 1 if a target is missed.
It also simulates 1,024 ranks. Needs Linux, transformers, peft and bitsandbytes.
"""

import argparse
import copy
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import peft
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from torch.distributed.fsdp import fully_shard

from qfsdp_matrix import audit
from qfsdp_matrix.audit import files, verdicts

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WATCHED, STEPS = 3, 4
TIME_TARGET, MEMORY_TARGET = 1.5, 64


def build(layers: int) -> Any:
    """One block is quantized, and copied. The values do not matter here."""
    config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=1, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    block = model.model.layers[0]
    for name, layer in list(block.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            shape = layer.in_features, layer.out_features
            block.set_submodule(name, bnb.nn.Linear4bit(*shape, False, quant_type="nf4").to("cpu"))
    model.model.layers.extend(copy.deepcopy(block) for _ in range(layers - 1))
    model.config.num_hidden_layers, blocks = layers, model.model.layers
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    for unit in (*blocks, model):
        fully_shard(unit)
    return model


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def run_rank(rank: int, folder: Path, layers: int, tokens: int, watched: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store{watched}", rank=rank, world_size=2)
    torch.manual_seed(0)
    if watched:
        audit.watch(folder, WATCHED)
    model, times = build(layers), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    batch = torch.randint(1000, (1, tokens))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    for _ in range(STEPS):
        start = time.process_time()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.process_time() - start)
    if rank == 0:
        (folder / f"{watched}.json").write_text(json.dumps([times, peak_mib()]))
    dist.destroy_process_group()


def comparing_seconds(folder: Path, ranks: int) -> float:
    record = json.loads((folder / "rank-0.json").read_text())
    many = folder / str(ranks)
    many.mkdir()
    for rank in range(ranks):
        (many / f"rank-{rank}.json").write_text(json.dumps(record | {"rank": rank, "world": ranks}))
    start = time.process_time()
    verdicts.judge(files.read_ranks(many))
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what the audit costs.")
    parser.add_argument("--layers", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--tokens", type=int, default=64)
    options, missed = parser.parse_args(), False
    # The second has glibc give freed tensors back at once, so that the peak follows them.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MALLOC_MMAP_THRESHOLD_="65536")
    mp.set_forkserver_preload(["__main__"])
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            folder, measured = Path(scratch), []
            for watched in False, True:
                arguments = folder, layers, options.tokens, watched
                mp.start_processes(run_rank, arguments, 2, start_method="forkserver")
                measured.append(json.loads((folder / f"{watched}.json").read_text()))
            (plain, plain_peak), (times, peak) = measured
            ratios = [ours / theirs for ours, theirs in zip(times, plain, strict=True)]
            missed |= max(ratios) > TIME_TARGET or peak - plain_peak > MEMORY_TARGET
            size = (folder / "rank-0.json").stat().st_size / 1024
            growth = comparing_seconds(folder, 1024) / comparing_seconds(folder, 128)
            print(
                f"{layers} layers, {plain[-1]:.1f} s a step: watched steps "
                f"{', '.join(f'{ratio:.2f}' for ratio in ratios[:WATCHED])}; a later one "
                f"{ratios[-1]:.2f}; {peak - plain_peak:+.0f} MiB; {size:.0f} KiB a rank; "
                f"comparing 1,024 ranks takes {growth:.1f} times as long as 128"
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
