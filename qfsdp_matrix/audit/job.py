"""Runs the user's command as if it had been typed, and ends none of its processes."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import startup

_PASSED_ON = [signal.Signals[f"SIG{n}"] for n in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")]
_PR_SET_PDEATHSIG = 1
_PIPE_BYTES = 1 << 16


def run(
    command: Sequence[str], folder: Path, steps: int, meanwhile: Callable[[], None]
) -> tuple[int, str]:
    """Gives the exit status, and the end of what the job wrote to its standard error."""
    environment = startup.environment(
        QFSDP_AUDIT_FOLDER=str(folder.resolve()), QFSDP_AUDIT_STEPS=str(steps)
    )
    job: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: Any = None) -> None:
        if job is None:
            return early.append(number)
        with contextlib.suppress(ProcessLookupError):  # a terminal sends these two to the group
            (os.killpg if number in (signal.SIGINT, signal.SIGQUIT) else os.kill)(job.pid, number)

    # One that we were told to ignore, as by nohup, must stay ignored in the job.
    numbers = [n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    tail: deque[bytes] = deque(maxlen=512)
    try:
        # In a session of its own, the job gets a Ctrl-C only through us, and so only once.
        job = subprocess.Popen(
            command,
            env=environment,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        for missed in early:
            pass_on(missed)
        copier = threading.Thread(target=_copy, args=(job, tail), daemon=True)
        copier.start()
        while job.poll() is None:
            meanwhile()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.5)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    copier.join()
    return job.returncode, b"".join(tail).decode(errors="replace")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value))


def _copy(job: subprocess.Popen[bytes], tail: deque[bytes]) -> None:
    assert job.stderr is not None
    while True:
        has_ended = job.returncode is not None
        if select.select([job.stderr], [], [], 0 if has_ended else 0.1)[0]:
            if not (chunk := os.read(job.stderr.fileno(), _PIPE_BYTES)):
                return
            tail.append(chunk)
            with contextlib.suppress(OSError):  # the job must go on, though nobody reads this
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
        if has_ended:
            # What the job has left running, such as an upload, would die of a closed pipe.
            subprocess.Popen(["cat"], stdin=job.stderr, stdout=2, start_new_session=True)
            return
