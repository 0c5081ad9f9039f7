"""What one more case costs under each launcher, against ranks with no isolation.

    python benchmarks/launchers.py [--cases N]

The case quantizes with modelopt's int8, shards with FSDP2 over 2 ranks, runs forward and
backward, and compares the gradients. The launchers take turns, so that a change in the
machine's load reaches them all. Exits 1 if a ratio misses its target.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from qfsdp_matrix import locators
from qfsdp_matrix.commands.session import Session
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Execution, Selection
from qfsdp_matrix.results import ids
from qfsdp_matrix.runner import lifetime
from qfsdp_matrix.suite import Job

CELL = "modelopt/int8/fsdp2/before/base/w2/backward"
CASE, CHECK = ids.parse(CELL)
ROUNDS = 10

Run = Callable[[int], list[float]]
"""Runs so many cases, and returns the seconds of each."""


@contextmanager
def launched(launcher: str) -> Iterator[tuple[Run, Callable[[], int]]]:
    """A launcher that has run its first case, and a reader of the bytes of its ranks' parent."""
    matrix = Matrix(Selection(patterns=(CELL,)))

    def one_case() -> float:
        started = time.perf_counter()
        outcome = dict(worker.run(matrix.backends[CASE.backend], CASE, [CHECK]))[CHECK]
        if outcome.status != "pass":
            sys.exit(f"{CELL} is {outcome.status}: {outcome.message}")
        return time.perf_counter() - started

    others = set(psutil.Process().children())
    with (
        tempfile.TemporaryDirectory() as scratch,
        Session(matrix, Execution("cpu", launcher), Path(scratch)).worker() as worker,
    ):
        one_case()
        parents = set(psutil.Process().children()) - others
        yield (
            lambda cases: [one_case() for _ in range(cases)],
            lambda: sum(parent.memory_info().rss for parent in parents),
        )


def _bare_rank(rank: int, folder: Path, links: list[Any]) -> None:
    os.dup2(log := os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(log, 2)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    lifetime.yield_to_lock_holders()
    torch.set_num_threads(1)
    backend = plugins.installed()[CASE.backend]
    adapter, recipe = locators.load(backend.locator)(), backend.recipes[CASE.recipe]
    job = Job(CASE, 2, 0, 0, None, folder, folder / "references")

    def one_case() -> float:
        started = time.perf_counter()
        trial = plugins.suite().trial(
            job, rank, adapter, recipe, torch.device("cpu"), lambda *_: None
        )
        trial.prepare(CHECK)
        if not dist.is_initialized():
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
            dist.barrier()  # rank 0 has saved the reference
        assert trial.run(CHECK).status == "pass"
        dist.barrier()
        return time.perf_counter() - started

    while cases := links[rank].recv():
        links[rank].send([one_case() for _ in range(cases)])
    dist.destroy_process_group()


@contextmanager
def bare() -> Iterator[Run]:
    """One pair of ranks and one process group for every case."""
    ours, theirs = zip(mp.Pipe(), mp.Pipe(), strict=True)

    def run(cases: int) -> list[float]:
        for link in ours:
            link.send(cases)
        first, _ = (link.recv() for link in ours)
        return list(first)

    with tempfile.TemporaryDirectory() as folder:
        ranks = mp.start_processes(_bare_rank, (Path(folder), theirs), 2, join=False, daemon=True)
        for link in theirs:
            link.close()
        run(1)
        yield run
        for link in ours:
            link.send(0)
        while ranks and not ranks.join():
            pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10, help=f"in each of {ROUNDS} rounds")
    few = parser.parse_args().cases
    times: dict[str, list[float]] = {"spawn": [], "fork": [], "pool": [], "bare": []}
    memory: dict[str, list[int]] = {"fork": [], "pool": []}
    with (
        launched("spawn") as (spawn, _),
        launched("fork") as fork,
        launched("pool") as pool,
        bare() as floor,
    ):
        for turn in range(ROUNDS):
            if turn % 3 == 1:
                times["spawn"] += spawn(1)
            for name, (run, parent_bytes) in (("fork", fork), ("pool", pool)):
                times[name] += run(few)
                memory[name].append(parent_bytes())
            times["bare"] += floor(few)
    cost = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, median in cost.items():
        print(f"{name:<6}{median:8.3f} s for one more case (median)")

    ratios = [
        ("fork / spawn", cost["fork"] / cost["spawn"], 1 / 40),
        ("fork / bare", cost["fork"] / cost["bare"], 2.5),
        ("pool / bare", cost["pool"] / cost["bare"], 1.5),
    ]
    for name, held in memory.items():
        # The targets are 10 and 1; the margins are for the noise of a short first round.
        growth = sum(times[name]) / sum(times[name][:few])
        ratios.append((f"{name}: time of 10x the cases", growth, 11))
        ratios.append((f"{name}: parent's memory after 10x", held[-1] / held[0], 1.02))
    for name, ratio, target in ratios:
        print(
            f"{name:<34}{ratio:8.3f}  target {target:.3g}  {'met' if ratio <= target else 'MISSED'}"
        )
    return int(any(ratio > target for _, ratio, target in ratios))


if __name__ == "__main__":
    sys.exit(main())
