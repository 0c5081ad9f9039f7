"""A host: the parent of one backend's ranks on one machine.

Under `fork` it imports the backend once and forks each rank. Under `spawn` and `pool` its ranks
are new interpreters. It judges nothing: it relays messages, and reports deaths and stacks.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfsdp_matrix.runner import evidence, lifetime
from qfsdp_matrix.runner.messages import Begin, Done, HostCommand, HostSpec, Reply

if TYPE_CHECKING:
    from qfsdp_matrix.runner.process_state import Snapshot

# torchrun's variables describe the agents' job, not a case's group.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC")


def main(link: Connection, spec: HostSpec, log: Path) -> None:
    host = Host(link, spec, log)

    def end(*_: object) -> None:
        # An exception raised from a handler could land in the clean-up, and skip it.
        host.kill(list(host.seats))
        host.reap()
        os._exit(0)  # tearing torch down takes longer than a case

    signal.signal(signal.SIGTERM, end)
    lifetime.detach(log, signal.SIGTERM)
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ.update(spec.variables)
    try:
        host.serve()
    except (EOFError, ConnectionError):
        pass
    finally:
        host.kill(list(host.seats))
    end()


def _rank_main(
    link: Connection,
    spec: HostSpec,
    seat: int,
    log: Path,
    snapshot: "Snapshot | None",
    inherited: list[Connection],
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    lifetime.detach(log, signal.SIGKILL)
    lifetime.yield_to_lock_holders()
    for connection in inherited:
        connection.close()
    if spec.share_gpu:
        # NCCL refuses two ranks on one GPU unless it takes them for two machines.
        os.environ["NCCL_HOSTID"] = f"qfsdp-seat-{seat}"
    try:
        from qfsdp_matrix.runner.rank import Rank
    except (ImportError, AttributeError) as error:
        link.recv()
        link.send(Reply(seat, evidence.from_exception(error, ours=True), raised=True, damaged=True))
        return
    Rank(link, spec, seat, snapshot).serve()


@dataclass
class Seat:
    process: BaseProcess
    link: Connection
    log: Path


class Host:
    def __init__(self, link: Connection, spec: HostSpec, log: Path) -> None:
        self._link, self._spec, self._log = link, spec, log
        self._snapshot: Snapshot | None = None
        self._to_import: list[str] = []
        self.seats: dict[int, Seat] = {}
        self._ranks: dict[int, int] = {}
        """The rank of each seat that is in the current job."""
        self._dying: list[BaseProcess] = []
        self._oom_kills = 0

    def serve(self) -> None:
        self._link.send(self._preload())
        while True:
            watched: dict[Any, int] = {}
            for seat in self._ranks:
                watched[self.seats[seat].link] = watched[self.seats[seat].process.sentinel] = seat
            ready = wait([self._link, *watched])
            for seat in {watched[source] for source in ready if source in watched}:
                self._relay(seat)
            if self._link in ready:
                self._obey(self._link.recv())

    def _preload(self) -> Reply:
        if self._spec.launcher == "fork":
            try:
                from qfsdp_matrix.runner import process_state, rank
            except (ImportError, AttributeError) as error:
                return Reply(0, evidence.from_exception(error, ours=True), raised=True)
            try:
                self._snapshot = process_state.Snapshot(rank.preload(self._spec))
            except Exception as error:
                return Reply(0, rank.failure(error), raised=True)
        return Reply(0)

    def _obey(self, message: object) -> None:
        if isinstance(message, HostCommand):
            stacks = self._stacks() if message.action == "stacks" else {}
            if message.action == "kill":
                self.kill(list(self.seats if self._snapshot else self._ranks))
            elif message.action == "keep":
                self._ranks = {}
            self._link.send(Done(stacks))
            return
        if isinstance(message, Begin):
            self._begin(message)
        for seat in self._ranks:
            with suppress(ConnectionError):  # its death is reported on the next turn
                self.seats[seat].link.send(message)

    def _begin(self, begin: Begin) -> None:
        self.kill([number for number, seat in self.seats.items() if not seat.process.is_alive()])
        self._ranks = dict(enumerate(begin.ranks))
        self._oom_kills = evidence.oom_kills()
        self._catch_up()
        forking = self._spec.launcher == "fork"
        context: Any = multiprocessing.get_context("fork" if forking else "spawn")
        for number in self._ranks.keys() - self.seats.keys():
            ours, theirs = context.Pipe()
            log = self._log.with_suffix(f".{number}.log")
            inherited = (
                [self._link, ours, *(s.link for s in self.seats.values())] if forking else []
            )
            process = context.Process(
                target=_rank_main, args=(theirs, self._spec, number, log, self._snapshot, inherited)
            )
            process.start()
            theirs.close()
            self.seats[number] = Seat(process, ours, log)
        self.reap()

    def _catch_up(self) -> None:
        """Import what earlier forks had to, so that the next ones need not."""
        if self._snapshot and self._to_import:
            for name in dict.fromkeys(self._to_import):
                with suppress(Exception):  # then a fork that needs it meets the failure itself
                    importlib.import_module(name)
            self._to_import.clear()
            self._snapshot = type(self._snapshot)(self._snapshot.adapter)
            gc.freeze()

    def _relay(self, number: int) -> None:
        seat = self.seats[number]
        with suppress(EOFError, ConnectionError):
            if seat.link.poll():
                message = seat.link.recv()
                if self._snapshot and isinstance(message, Reply):
                    self._to_import += message.imported
                self._link.send(message)
                return
        seat.process.join(5)
        starved = evidence.oom_kills() > self._oom_kills
        outcome = evidence.from_death(seat.process.exitcode or 0, lifetime.tail(seat.log), starved)
        self._link.send(Reply(self._ranks[number], outcome, raised=True, damaged=True))
        self.kill([number])

    def _stacks(self) -> dict[int, str]:
        starts = {}
        for number in self._ranks:
            seat = self.seats[number]
            starts[number] = seat.log.stat().st_size if seat.log.exists() else 0
            assert seat.process.pid
            os.kill(seat.process.pid, lifetime.STACK_SIGNAL)
        time.sleep(0.5)  # faulthandler gives no sign that it has finished
        return {self._ranks[n]: lifetime.tail(self.seats[n].log, at) for n, at in starts.items()}

    def kill(self, numbers: list[int]) -> None:
        """SIGTERM may call this again at any point, so a seat is forgotten only once killed."""
        for seat in [self.seats[number] for number in numbers]:
            assert seat.process.pid
            seat.process.kill()
            with suppress(ProcessLookupError):  # the group holds whatever the rank started
                os.killpg(seat.process.pid, signal.SIGKILL)
        for number in numbers:
            seat = self.seats.pop(number)
            self._dying.append(seat.process)
            seat.link.close()
            seat.log.unlink(missing_ok=True)
            self._ranks.pop(number, None)
        # The kernel can free a fork while the next is made. Other ranks may hold a GPU.
        if self._spec.launcher != "fork":
            self.reap()

    def reap(self) -> None:
        while self._dying:
            self._dying[-1].join()
            self._dying.pop().close()
