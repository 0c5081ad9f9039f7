"""Runs each module's `rank_cases(world)` on real gloo ranks, at one world size after another.

A new interpreter calls the module's `preload`, if any, and forks the ranks. pytest's own process
may have used threads, and importing modelopt would patch its torch. Each case gets a folder of its
own, whose parent all of the module's cases share.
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


def run(modules, worlds, folder):
    """A function that fails with what the ranks said, unless a case passed on all of them."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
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


def _rank(cases, rank, world, folder):
    import torch.distributed as dist

    store, timeout = f"file://{folder}/store{world}", datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, world, rank)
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
    module = importlib.import_module(name)
    getattr(module, "preload", lambda: None)()
    gc.freeze()  # or each rank's collector would copy and search all that was imported
    for world in worlds:
        cases, fork = module.rank_cases(world), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(cases, r, world, folder)) for r in range(world)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


if __name__ == "__main__":
    lifetime.collect_rarely()
    for name in sys.argv[3:]:
        _launch(name, json.loads(sys.argv[2]), Path(sys.argv[1], name))
