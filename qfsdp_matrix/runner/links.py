"""A worker's handle on a host."""

import multiprocessing
import os
import uuid
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Protocol
from unittest import mock

from qfsdp_matrix.results import Outcome
from qfsdp_matrix.runner import evidence, host, lifetime
from qfsdp_matrix.runner.messages import HostSpec


class Link(Protocol):
    connection: Connection

    def post_mortem(self) -> Outcome:
        """Why the host's end of the connection closed."""

    def close(self) -> None: ...


def start_quiet_tracker() -> None:
    """Start multiprocessing's resource tracker, which would warn of each killed rank's locks."""
    quiet = f"{os.environ.get('PYTHONWARNINGS', '')},ignore:resource_tracker".lstrip(",")
    with mock.patch.dict(os.environ, PYTHONWARNINGS=quiet):
        resource_tracker.ensure_running()


class LocalLink:
    """A host on this machine. It dies with the thread that made it."""

    def __init__(self, spec: HostSpec) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._log = spec.scratch / f"host-{uuid.uuid4().hex}.log"
        self._process = context.Process(target=host.main, args=(theirs, spec, self._log))
        self._process.start()
        theirs.close()

    def post_mortem(self) -> Outcome:
        self._process.join(5)
        return evidence.from_death(self._process.exitcode or 0, lifetime.tail(self._log))

    def close(self) -> None:
        self.connection.close()
        self._process.terminate()
        self._process.join(3)
        self._process.kill()
        self._process.join()
        self._log.unlink(missing_ok=True)
