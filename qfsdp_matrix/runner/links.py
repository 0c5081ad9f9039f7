"""A worker's handle on a host."""

import multiprocessing
import os
import threading
import uuid
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

from qfsdp_matrix.errors import RunStopped
from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.runner import evidence, host, lifetime
from qfsdp_matrix.runner.messages import HostSpec

_fork_server = threading.Event()


def start_quiet_tracker() -> None:
    """Start multiprocessing's resource tracker, which would warn of each killed rank's locks."""
    quiet = f"{os.environ.get('PYTHONWARNINGS', '')},ignore:resource_tracker".lstrip(",")
    with mock.patch.dict(os.environ, PYTHONWARNINGS=quiet):
        resource_tracker.ensure_running()


def start_fork_server() -> None:
    """Have `fork` hosts start from one process that has loaded torch.

    It takes over multiprocessing's fork server, so only a program of our own may call it.
    """
    start_quiet_tracker()
    multiprocessing.set_forkserver_preload([f"{__package__}.fork_server"])
    forkserver.ensure_running()
    _fork_server.set()


class LocalLink:
    """A host on this machine. It does not outlive the program."""

    def __init__(self, spec: HostSpec) -> None:
        served = spec.launcher == "fork" and _fork_server.is_set()
        context: Any = multiprocessing.get_context("forkserver" if served else "spawn")
        self.connection, theirs = context.Pipe()
        self._log = spec.scratch / f"host-{uuid.uuid4().hex}.log"
        self._process = context.Process(target=host.main, args=(theirs, spec, self._log))
        self._process.start()
        theirs.close()

    def post_mortem(self) -> Outcome:
        """Why the host's end of the connection closed."""
        self._process.join(5)
        return evidence.from_death(self._process.exitcode or 0, lifetime.tail(self._log))

    def close(self) -> None:
        self.connection.close()
        self._process.terminate()
        self._process.join(3)
        self._process.kill()
        self._process.join()
        self._log.unlink(missing_ok=True)


class RemoteLink:
    """A host on another agent."""

    def __init__(self, connection: Connection, rank: int) -> None:
        self.connection, self._rank = connection, rank

    def post_mortem(self) -> Outcome:
        raise RunStopped(f"the job's rank {self._rank} was lost, with its node or its host")

    def close(self) -> None:
        self.connection.close()


Link = LocalLink | RemoteLink
