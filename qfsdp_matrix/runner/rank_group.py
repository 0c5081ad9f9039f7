"""Directs the ranks of one backend, and picks the root cause out of what they report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

from qfsdp_matrix.errors import RunStopped
from qfsdp_matrix.results.cells import WORST_FIRST, Outcome
from qfsdp_matrix.runner import evidence
from qfsdp_matrix.runner.links import Link
from qfsdp_matrix.runner.messages import Begin, Do, Done, HostCommand, Join, Reply, Stage
from qfsdp_matrix.suite import Job

IMPORT_TIMEOUT = 1800.0  # on a GPU, a backend may compile its kernels
_GRACE = 1.0  # for the peers of a rank that raised, which may be stuck in a collective
_TRANSPORT_GRACE = 5.0  # for the real cause of a transport error to arrive
_HOST_TIMEOUT = 60.0


class HostLost(Exception):
    """The ranks' parent died. The argument is its post-mortem."""


@dataclass(frozen=True)
class GroupReply:
    """All the ranks' replies to one command, as one."""

    outcome: Outcome | None
    raised: bool = False
    shared: bool = False
    """It failed in a stage that every check of the case goes through."""
    seconds: float = 0.0
    """How long the ranks took over the command."""


class RankGroup:
    def __init__(self, links: Sequence[Link], stop: Connection, timeout: float) -> None:
        self._links, self._stop, self._timeout = links, stop, timeout
        self._size = 0
        self._stages: dict[int, Stage] = {}
        self.intact = True
        """Every rank is alive and waiting for a command."""

    def ready(self) -> Outcome | None:
        """Wait for the hosts to import the backend, and return the failure if one does not."""
        deadline = time.monotonic() + max(IMPORT_TIMEOUT, self._timeout)
        try:
            replies = [self._receive(deadline) for _ in self._links]
        except HostLost as lost:
            replies = [Reply(0, lost.args[0])]
        for reply in replies:
            outcome = reply.outcome if reply else evidence.from_hang("", IMPORT_TIMEOUT)
            if outcome:
                return outcome.model_copy(update={"stage": "import"})
        return None

    def begin(self, job: Job) -> GroupReply:
        self._size, self._stages, self.intact = job.ranks, {}, True
        for node, link in enumerate(self._links):
            self._send(link, Begin(job, tuple(range(node, job.ranks, len(self._links)))))
        return self._collect("import", max(IMPORT_TIMEOUT, self._timeout))

    def ask(self, command: Join | Do, stage: str) -> GroupReply:
        started = time.monotonic()
        for link in self._links:
            self._send(link, command)
        reply = self._collect(stage, self._timeout)
        return replace(reply, seconds=time.monotonic() - started)

    def dismiss(self, keep: bool) -> None:
        """End the job. Ranks are kept only if every one of them leaves it undamaged."""
        if keep and self.intact:
            keep = not self.ask(Do("leave"), "").raised
        self._tell_hosts(HostCommand("keep" if keep and self.intact else "kill"))

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _collect(self, stage: str, timeout: float) -> GroupReply:
        replies: dict[int, Reply] = {}
        deadline, failed = time.monotonic() + timeout, False
        while len(replies) < self._size and (message := self._receive(deadline)):
            if isinstance(message, Stage):
                self._stages[message.rank] = message
                if not failed:
                    deadline = time.monotonic() + timeout
                continue
            if message.rank not in replies or not replies[message.rank].raised:
                replies[message.rank] = message
            if message.raised:
                failed = True
                grace = _TRANSPORT_GRACE if message.transport else _GRACE
                deadline = min(deadline, time.monotonic() + grace)
        silent = [rank for rank in range(self._size) if rank not in replies]
        raised = [reply for reply in replies.values() if reply.raised]
        # If only some ranks raised, the others may have collectives in flight.
        uneven = 0 < len(raised) < self._size
        if silent or uneven or any(r.damaged or r.transport for r in replies.values()):
            self.intact = False
        if raised:
            cause = min(raised, key=_weight)
            assert cause.outcome
            return self._failure(cause.rank, cause.outcome, stage)
        if silent:
            return self._hang(silent, stage, timeout)
        return GroupReply(_worst(replies, stage))

    def _hang(self, silent: list[int], stage: str, timeout: float) -> GroupReply:
        stacks = self._tell_hosts(HostCommand("stacks"))
        hangs = {rank: evidence.from_hang(stacks.get(rank, ""), timeout) for rank in silent}
        # The rank to blame is the one that the others are waiting for.
        rank = min(silent, key=lambda r: (hangs[r].frame.startswith("torch/distributed/"), r))
        return self._failure(rank, hangs[rank], stage)

    def _failure(self, rank: int, outcome: Outcome, stage: str) -> GroupReply:
        at = self._stages.get(rank, Stage(rank, stage, False))
        if outcome.status == "wrong":  # it came before the exception, and holds for one check
            at = Stage(rank, outcome.stage or stage, False)
        placed = outcome.model_copy(update={"rank": rank, "stage": at.name})
        return GroupReply(placed, raised=True, shared=at.shared)

    def _tell_hosts(self, command: HostCommand) -> dict[int, str]:
        for link in self._links:
            self._send(link, command)
        done: list[Done] = []
        deadline = time.monotonic() + _HOST_TIMEOUT
        while len(done) < len(self._links):
            message = self._receive(deadline)
            if message is None:
                raise RunStopped(f"the ranks' parent gave no answer for {_HOST_TIMEOUT:g} s")
            if isinstance(message, Done):
                done.append(message)
        return {rank: stack for answer in done for rank, stack in answer.stacks.items()}

    def _send(self, link: Link, message: object) -> None:
        try:
            link.connection.send(message)
        except OSError:
            raise HostLost(link.post_mortem()) from None

    def _receive(self, deadline: float) -> Any:
        """The next message from any host, or None at the deadline."""
        connections = [link.connection for link in self._links]
        ready = wait([self._stop, *connections], max(deadline - time.monotonic(), 0))
        if self._stop in ready:
            raise RunStopped("interrupted")
        for link in self._links:
            if link.connection in ready:
                try:
                    return link.connection.recv()
                except (EOFError, OSError):
                    raise HostLost(link.post_mortem()) from None
        return None


def _weight(reply: Reply) -> tuple[bool, bool, bool, int]:
    """Least for the root cause: a silent fault, a death, then what is more than a lost peer."""
    silent = bool(reply.outcome and reply.outcome.status == "wrong")
    return not silent, not reply.damaged, reply.transport, reply.rank


def _worst(replies: dict[int, Reply], stage: str) -> Outcome | None:
    """The lowest rank with the worst status or, of a pass, the rank with the largest error."""
    outcomes = {rank: reply.outcome for rank, reply in sorted(replies.items()) if reply.outcome}
    if not outcomes:
        return None
    rank = min(outcomes, key=lambda rank: WORST_FIRST.index(outcomes[rank].status))
    if outcomes[rank].status == "pass":
        return max(outcomes.values(), key=lambda outcome: outcome.metrics.get("error") or 0)
    return outcomes[rank].model_copy(update={"rank": rank, "stage": outcomes[rank].stage or stage})
