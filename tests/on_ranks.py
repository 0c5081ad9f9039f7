"""Runs each module's `rank_cases(world)` on real ranks, at one world size after another.

A new interpreter calls the module's `preload`, if any, and forks the ranks. pytest's own process
may have used threads, and importing modelopt would patch its torch. Each case gets a folder of its
own, whose parent all of the module's cases share.

The ranks use gloo on the CPU. With RANKS_DEVICE=cuda they use NCCL, and share GPUs if there are too
few. They are then new interpreters, since importing a backend starts CUDA, which cannot be forked.
"""

import contextlib
import datetime
import gc
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from qfsdp_matrix.runner import lifetime

DEVICE = os.environ.get("RANKS_DEVICE", "cpu")


def device():
    """This rank's."""
    import torch

    return torch.device(DEVICE, None if DEVICE == "cpu" else torch.cuda.current_device())


def variables(rank):
    """They keep a rank on loopback, and let it share a GPU: NCCL takes it for another machine."""
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
    }


def run(modules, worlds, folder):
    """A function that fails with what the ranks said, unless a case passed on all of them."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, str(folder), json.dumps(worlds), *modules]
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as launcher:
        try:
            _, stderr = launcher.communicate(timeout=600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)

    def check(module, world, name):
        reports = [_report(folder / module, world, name, rank) for rank in range(world)]
        said = [p.read_text() if p.exists() else f"did not run:\n{stderr[-2000:]}" for p in reports]
        assert not any(said), "\n".join(
            f"{name}, rank {rank} of {world}: {text}" for rank, text in enumerate(said) if text
        )

    return check


def _report(folder, world, name, rank):
    return Path(folder, f"{name.replace('/', '-')}.{rank}of{world}.txt")


def _preloaded(name):
    module = importlib.import_module(name)
    getattr(module, "preload", lambda: None)()
    return module


def _rank(module, rank, world, folder):
    import torch
    import torch.distributed as dist

    os.environ.update(variables(rank))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    cases = _preloaded(module).rank_cases(world)
    store, timeout = f"file://{folder}/store{world}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", store, timeout, world, rank)
    for name, case in cases.items():
        try:
            case(_report(folder, world, name, "all").with_suffix(""))
        except BaseException:  # pytest.raises fails with one that is not an Exception
            _report(folder, world, name, rank).write_text(traceback.format_exc())
            return  # the ranks may be out of step now
        _report(folder, world, name, rank).write_text("")
    dist.barrier()


def _launch(name, worlds, folder):
    import torch._dynamo  # noqa: F401  (FSDP imports it on first use, once in every rank)

    folder.mkdir()
    module = _preloaded(name)
    gc.freeze()  # or each rank's collector would copy and search all that was imported
    context = multiprocessing.get_context("fork" if DEVICE == "cpu" else "spawn")
    for world in filter(module.rank_cases, worlds):
        ranks = [context.Process(target=_rank, args=(name, r, world, folder)) for r in range(world)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


if __name__ == "__main__":
    lifetime.collect_rarely()
    for name in sys.argv[3:]:
        _launch(name, json.loads(sys.argv[2]), Path(sys.argv[1], name))
