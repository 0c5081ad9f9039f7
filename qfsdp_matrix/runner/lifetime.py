"""Ties a child process to its parent, and keeps its output off the terminal."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

STACK_SIGNAL = signal.SIGUSR1
_PR_SET_PDEATHSIG = 1


def detach(log: Path, on_parent_death: signal.Signals) -> None:
    """Lead a new process group, which Ctrl-C does not reach and one kill ends."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(on_parent_death))
    parent = multiprocessing.parent_process()
    if parent and not parent.is_alive():
        os._exit(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    faulthandler.enable(2, all_threads=True)
    faulthandler.register(STACK_SIGNAL, 2, all_threads=True)


def yield_to_lock_holders() -> None:
    """gloo's receiving thread spins on a lock, so it must not preempt the thread that holds it."""
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes refuse, and it only saves time
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def tail(log: Path, start: int = 0) -> str:
    """The end of a log, from no earlier than `start`."""
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 32_000))
        return file.read().decode(errors="replace")


def collect_rarely() -> None:
    """Importing torch and building models make many objects, and little garbage."""
    gc.set_threshold(50_000)
