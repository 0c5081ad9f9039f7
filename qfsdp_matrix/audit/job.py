"""Runs the user's command as if it had been typed, and leaves no process of it behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from .. import startup

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def run(
    command: Sequence[str], folder: Path, steps: int, meanwhile: Callable[[], None]
) -> tuple[int, str]:
    """Gives the exit status, and the end of what the job wrote to its standard error."""
    environment = startup.environment(
        QFSDP_AUDIT_FOLDER=str(folder.resolve()), QFSDP_AUDIT_STEPS=str(steps)
    )
    earlier = set(psutil.Process().children(recursive=True))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to us, so that we can find them
    # In a session of its own, the job gets a Ctrl-C only through us, and so only once.
    job = subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )

    def pass_on(number: int, frame: Any) -> None:
        with contextlib.suppress(ProcessLookupError):  # a terminal sends these two to the group
            (os.killpg if number in (signal.SIGINT, signal.SIGQUIT) else os.kill)(job.pid, number)

    handlers = {n: signal.signal(n, pass_on) for n in (signal.Signals[s] for s in _PASSED_ON)}
    tail: deque[bytes] = deque(maxlen=2048)
    copier = threading.Thread(target=_copy, args=(job.stderr, tail), daemon=True)
    copier.start()
    try:
        while job.poll() is None:
            meanwhile()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.5)
    finally:
        _end(set(psutil.Process().children(recursive=True)) - earlier)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    copier.join(5)
    return job.returncode, b"".join(tail).decode(errors="replace")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value))


def _copy(source: IO[bytes], tail: deque[bytes]) -> None:
    while chunk := os.read(source.fileno(), 4096):
        tail.append(chunk)
        with contextlib.suppress(OSError):  # the job must go on, though nobody reads this
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()


def _end(processes: set[psutil.Process]) -> None:
    for send in psutil.Process.terminate, psutil.Process.kill:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)
        processes = set(psutil.wait_procs(processes, timeout=5)[1])
