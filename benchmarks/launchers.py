"""What one more case costs under each launcher, against ranks with no isolation.

    python benchmarks/launchers.py [--cases N]

The case quantizes with modelopt's int8, shards with FSDP2 over 2 ranks, runs forward and
backward, and compares the gradients. Exits 1 if a ratio misses its target.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from qfsdp_matrix import ids, registry
from qfsdp_matrix.runner import lifetime
from qfsdp_matrix.session import Matrix, Session
from qfsdp_matrix.settings import Execution, Selection
from qfsdp_matrix.suite import Job

CELL = "modelopt/int8/fsdp2/before/base/w2/backward"
CASE, CHECK = ids.parse(CELL)


def launched(launcher: str, cases: int) -> tuple[list[float], list[int]]:
    """The seconds of each case after the first, and the bytes of the ranks' parent after each."""
    matrix = Matrix(Selection(patterns=(CELL,)))
    seconds, memory = [], []
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(matrix, Execution("cpu", launcher), Path(scratch))
        with session.worker() as worker:
            for _ in range(cases + 1):
                started = time.perf_counter()
                outcome = dict(worker.run(matrix.backends[CASE.backend], CASE, [CHECK]))[CHECK]
                seconds.append(time.perf_counter() - started)
                if outcome.status != "pass":
                    sys.exit(f"{CELL} is {outcome.status}: {outcome.message}")
                memory.append(sum(c.memory_info().rss for c in psutil.Process().children()))
    return seconds[1:], memory[1:]


def _bare_rank(rank: int, folder: Path, cases: int, times: Any) -> None:
    os.dup2(log := os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(log, 2)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    lifetime.yield_to_lock_holders()
    torch.set_num_threads(1)
    adapter = registry.load_object(registry.installed()[CASE.backend].source)()
    job = Job(CASE, 2, 0, 0, None, folder, folder / "references")
    for case in range(cases + 1):
        started = time.perf_counter()
        trial = registry.suite().trial(job, rank, adapter, torch.device("cpu"), lambda *_: None)
        trial.prepare(CHECK)
        if case == 0:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        assert trial.run(CHECK).status == "pass"
        dist.barrier()
        if case and rank == 0:
            times.put(time.perf_counter() - started)
    dist.destroy_process_group()


def bare(cases: int) -> list[float]:
    """One pair of ranks and one process group for every case."""
    times = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_bare_rank, (Path(folder), cases, times), nprocs=2)
    return [times.get() for _ in range(cases)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10, help="fork and pool run ten times this")
    few = parser.parse_args().cases
    runs = {launcher: launched(launcher, 10 * few) for launcher in ("fork", "pool")}
    times = {"spawn": launched("spawn", 2)[0], **{name: run[0] for name, run in runs.items()}}
    cost = {name: statistics.median(t) for name, t in (times | {"bare": bare(10 * few)}).items()}
    for name, median in cost.items():
        print(f"{name:<6}{median:8.3f} s for one more case (median)")

    ratios = [
        ("fork / spawn", cost["fork"] / cost["spawn"], 1 / 40),
        ("fork / bare", cost["fork"] / cost["bare"], 2.5),
        ("pool / bare", cost["pool"] / cost["bare"], 1.5),
    ]
    for name, (seconds, memory) in runs.items():
        # The targets are 10 and 1; the margins are for the noise of a short first stretch.
        ratios.append((f"{name}: time of 10x the cases", sum(seconds) / sum(seconds[:few]), 11))
        ratios.append((f"{name}: parent's memory after 10x", memory[-1] / memory[few - 1], 1.02))
    for name, ratio, target in ratios:
        print(
            f"{name:<34}{ratio:8.3f}  target {target:.3g}  {'met' if ratio <= target else 'MISSED'}"
        )
    return int(any(ratio > target for _, ratio, target in ratios))


if __name__ == "__main__":
    sys.exit(main())
