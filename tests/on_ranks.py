"""Runs a test module's `rank_cases` on real gloo ranks, which all of its tests then share.

A fresh interpreter imports torch once and forks the ranks: pytest's own process may have used
threads, which makes it unsafe to fork.
"""

import contextlib
import datetime
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path


def run(module, world, folder):
    """Case name -> None if it passed on every rank, or else what went wrong."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, module, str(world), str(folder)]
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as launcher:
        try:
            _, stderr = launcher.communicate(timeout=600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    reports = [Path(folder, f"rank{rank}.json") for rank in range(world)]
    reports = [json.loads(path.read_text()) if path.exists() else {} for path in reports]
    outcomes = {}
    for name in importlib.import_module(module).rank_cases(world):
        problems = [report.get(name, f"did not finish:\n{stderr[-2000:]}") for report in reports]
        outcomes[name] = "\n".join(f"rank {i}: {p}" for i, p in enumerate(problems) if p) or None
    return outcomes


def _rank(cases, rank, world, folder):
    import torch.distributed as dist

    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(seconds=60),
    )
    report = {}
    for name, case in cases.items():
        try:
            case(Path(folder, name))
            report[name] = None
        except BaseException:  # pytest.raises fails with one that is not an Exception
            report[name] = traceback.format_exc()
        Path(folder, f"rank{rank}.json").write_text(json.dumps(report))
        if report[name]:
            return  # the ranks may be out of step now, so later results would mean nothing
    dist.barrier()


def _launch(module, world, folder):
    import torch._dynamo  # noqa: F401  (FSDP imports it on first use, once in every rank)

    cases = importlib.import_module(module).rank_cases(world)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(cases, r, world, folder)) for r in range(world)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    _launch(sys.argv[1], int(sys.argv[2]), sys.argv[3])
