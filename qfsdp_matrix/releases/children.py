"""Runs Python modules in child processes, none of which outlives an interruption."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_GRACE_SECONDS = 5


def interrupt_on_signals() -> None:
    """A child has a session of its own, so it stops only if this process lives to stop it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)


def python(
    module: str, *arguments: str | Path, variables: Mapping[str, str] = {}, capture: bool = True
) -> subprocess.CompletedProcess[str]:
    """`python -m`, with these environment variables added."""
    # Without -P, a checkout in the working directory would be imported in place of a release.
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    pipe = subprocess.PIPE if capture else None
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        text=True,
        errors="replace",
        env={**os.environ, **variables},
        start_new_session=True,
    ) as child:
        try:
            out, err = child.communicate()
        except BaseException:
            _end(child)
            raise
    return subprocess.CompletedProcess(command, child.returncode, out, err)


def program(
    arguments: Sequence[str | Path], packages: Path | None, capture: bool = True
) -> subprocess.CompletedProcess[str]:
    """`qfsdp-matrix`, with a folder of packages in front of the environment's own."""
    path = os.pathsep.join(str(p) for p in (packages, os.environ.get("PYTHONPATH")) if p)
    variables = {"PYTHONPATH": path} if path else {}
    return python("qfsdp_matrix", *arguments, variables=variables, capture=capture)


def _end(child: subprocess.Popen[str]) -> None:
    """Ask first, so that the child can tidy up. A second Ctrl-C cuts the wait short."""
    family = []
    try:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(child.pid).children(recursive=True)
        child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        for process in family:  # hosts and ranks lead groups of their own
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()
