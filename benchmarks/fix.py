"""What `fix` costs: a step against one with `prepare_`, and the start of a Python without torch.

    python benchmarks/fix.py

Each figure is the least of several rounds taken in turn. Exits 1 if a target is missed. Needs
bitsandbytes.
"""

import os
import subprocess
import sys
import tempfile
import time

import bitsandbytes as bnb
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.fsdp import fully_shard

from qfsdp_matrix import shardable, startup

# The two models are the same once they are sharded, so the first target only allows for noise.
STEP_TARGET, SHARE_TARGET, START_TARGET = 1.05, 1.05, 0.020
WIDTH, DEPTH, RANKS, ROUNDS = 256, 8, 2, 60


def build() -> nn.Sequential:
    torch.manual_seed(0)
    frozen = [bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False).to("cpu") for _ in range(DEPTH)]
    return nn.Sequential(*(nn.Sequential(layer, nn.LayerNorm(WIDTH)) for layer in frozen))


def shard(model: nn.Sequential) -> nn.Sequential:
    for unit in (*model, model):
        fully_shard(unit)
    return model


def run_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    models = {"prepare_": shard(shardable.prepare_(build()))}
    shardable.enable()
    models["fix"] = shard(build())
    least = dict.fromkeys(models, float("inf"))
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.process_time()
            model(torch.ones(4, WIDTH)).sum().backward()
            least[name] = min(least[name], time.process_time() - start)
    saved = build().state_dict().items()
    whole = sum(tensor.nbytes for key, tensor in saved if ".0." in key)
    frozen = [p for p in models["fix"].parameters() if not p.requires_grad]
    share = sum(p.to_local().nbytes for p in frozen) / (whole / RANKS)  # type: ignore[attr-defined]
    step = least["fix"] / least["prepare_"]
    if rank == 0:
        print(f"a step, over one with prepare_: {step:.2f}")
        print(f"a rank's frozen bytes, over its share: {share:.3f}")
    dist.destroy_process_group()
    sys.exit(rank == 0 and (step > STEP_TARGET or share > SHARE_TARGET))


def start_delay() -> float:
    variants = {"plain": dict(os.environ), "fix": startup.environment(QFSDP_FIX="1")}
    least = dict.fromkeys(variants, float("inf"))
    for _ in range(ROUNDS):
        for name, variables in variants.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", "pass"], env=variables, check=True)
            least[name] = min(least[name], time.perf_counter() - start)
    delay = least["fix"] - least["plain"]
    print(f"a Python without torch starts {delay * 1000:.1f} ms later")
    return delay


def main() -> None:
    is_late = start_delay() > START_TARGET
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, (folder,), RANKS)
    sys.exit(is_late)


if __name__ == "__main__":
    main()
