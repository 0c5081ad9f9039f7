"""The part of every script that starts the ranks. It is copied like the kit, and never run here."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ..kit import building
from ..kit.check import Check
from ..kit.setups import Setup
from ..kit.verdict import Verdict

CANNOT_TELL = 125
"""What `git bisect run` takes for "skip this one"."""


@dataclass(frozen=True)
class Cell:
    setup: Setup
    check: Check
    launches: tuple[int, ...]
    order: tuple[int, ...]
    """The launches' numbers."""
    grouped: bool
    backend_on_gpus: str
    packages: tuple[str, ...]
    capability: tuple[int, int] | None
    preload: Callable[[str], None] | None
    rounds: bool
    seconds: int
    expected: str


def run_rank(cell: Cell, rank: int, launch: int, folder: Path, verdicts: Any) -> None:
    setup = cell.setup
    gpu = rank if torch.cuda.device_count() >= max(cell.launches) else -1
    device = torch.device(f"cuda:{gpu}" if gpu >= 0 else "cpu")
    globals().update(RANK=rank, LAUNCH=launch, FOLDER=folder, DEVICE=device, LOADED=[])
    torch.cuda.set_device(gpu)
    os.setpgid(0, 0)
    if cell.preload:
        cell.preload(device.type)
    verdict = Verdict()
    if setup.param_dtype:
        globals().update(STAND_IN=False, ROUNDING=0.0)
        try:
            expected = cell.check.expect(setup)
            if cell.rounds:
                globals().update(ROUNDING=building.rounding(setup))
        except Exception as error:
            print(f"no reference runs under this policy, so only an error can tell: {error!r}")
            globals().update(STAND_IN=True)
            expected = cell.check.expect(setup)
    else:
        expected = cell.check.expect(setup)
    if setup.rank0_load and not launch:
        building.load_on_rank0(setup, cell.check.loads)
    if cell.grouped:
        backend = cell.backend_on_gpus if gpu >= 0 else "gloo"
        store = f"file://{folder}/{launch}"
        dist.init_process_group(backend, store, rank=rank, world_size=cell.launches[launch])
    cell.check.verify(setup, expected, verdict)
    if setup.stand_in and expected is not None:
        verdict.status, verdict.message = "untested", "nothing raised"
    print(f"actual, on rank {rank} ({device}): {verdict.status}", verdict.message, flush=True)
    verdicts.put(verdict.status)
    if cell.grouped:
        dist.barrier()
    os._exit(0)


def main(cell: Cell) -> int:
    print(
        *(f"{name} {version(name)}" for name in cell.packages), cell.expected, sep="\n", flush=True
    )
    if cell.capability:
        enough = torch.cuda.device_count() >= max(cell.launches)
        if not (enough and torch.cuda.get_device_capability() >= cell.capability):
            print(f"this needs {max(cell.launches)} GPUs of capability {cell.capability} or later")
            return CANNOT_TELL
    start = "spawn" if torch.cuda.device_count() else "fork"
    if torch.cuda.device_count() < max(cell.launches):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if cell.preload:  # first here, since what it compiles must not be taken for a hang
        cell.preload("cuda" if torch.cuda.device_count() >= max(cell.launches) else "cpu")
    verdicts = mp.get_context(start).SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        for launch in cell.order:
            arguments, count = (launch, Path(folder), verdicts), cell.launches[launch]
            ranks: Any = mp.start_processes(
                partial(run_rank, cell), arguments, count, join=False, start_method=start
            )
            try:
                if not any(ranks.join(1, grace_period=1) for _ in range(cell.seconds)):
                    sys.exit(f"actual: the ranks hang for {cell.seconds} s")
            except mp.ProcessRaisedException:  # it has the first rank's, and they may differ
                sys.exit(
                    "actual: "
                    + "\n".join(
                        dict.fromkeys(
                            pickle.loads(file.read_bytes())
                            for file in map(Path, ranks.error_files)
                            if file.exists()
                        )
                    )
                )
            finally:
                for process in ranks.processes:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if statuses := {verdicts.get() for _ in range(count)} - {"pass"}:
                return CANNOT_TELL if statuses == {"untested"} else 1
    return 0
