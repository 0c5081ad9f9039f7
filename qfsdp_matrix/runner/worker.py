"""Runs one case at a time, with a new process group after any check that raised."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from qfsdp_matrix.errors import RunStopped
from qfsdp_matrix.planning.plugins import Backend
from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.runner.messages import Do, Join
from qfsdp_matrix.runner.rank_group import GroupReply, HostLost, RankGroup
from qfsdp_matrix.runner.run_config import RunConfig
from qfsdp_matrix.suite import Job, Suite

_Parent = tuple[str, tuple[str, ...]]
"""A backend, and what else its ranks' parent imports. An import can change a backend's results."""


class Worker:
    def __init__(
        self, config: RunConfig, suite: Suite, gpus: Sequence[str], stop: Connection
    ) -> None:
        self._config, self._suite, self._gpus, self._stop = config, suite, gpus, stop
        self._groups: dict[_Parent, RankGroup] = {}
        self._broken: dict[_Parent, Outcome] = {}
        """Backends that do not import."""

    def run(self, backend: Backend, case: Case, checks: list[str]) -> Iterator[tuple[str, Outcome]]:
        """Each check's outcome as it is observed. Exhaust it before the next call."""
        scratch = self._config.hosts.scratch / uuid.uuid4().hex
        pending = dict.fromkeys(checks, 0)  # the launch that each check has reached
        spent = dict.fromkeys(checks, 0.0)
        while pending:
            job, batch = self._next_launch(case, pending, scratch)
            for check, reply in self._launch(backend, job, batch):
                assert reply.outcome
                spent[check] += reply.seconds
                pending[check] += 1
                more = pending[check] < len(self._suite.launches(case, check))
                if not (more and reply.outcome.status == "pass"):
                    # The others would build the same model, and fail in the same place.
                    everyone = reply.shared and job.step == 0
                    for name in [c for c in pending if c == check or (everyone and not pending[c])]:
                        del pending[name]
                        seconds = round(spent[name], 3)
                        yield name, reply.outcome.model_copy(update={"seconds": seconds})
        shutil.rmtree(scratch, ignore_errors=True)

    def import_failure(self, backend: Backend) -> Outcome | None:
        case = Case(backend.name, next(iter(backend.recipes)))
        scratch = self._config.hosts.scratch
        if group := self._begin(backend, Job(case, 1, 0, 0, None, scratch, scratch)):
            group.dismiss(keep=False)
        return self._broken.get(self._parent(case))

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def _next_launch(
        self, case: Case, pending: dict[str, int], scratch: Path
    ) -> tuple[Job, list[str]]:
        """The first pending check's launch, and every check that can share it."""
        shapes = {
            check: (self._suite.launches(case, check)[step], step)
            for check, step in pending.items()
        }
        ranks, step = min(shapes.values(), key=lambda shape: shape[1])
        config = self._config
        references = config.hosts.scratch / "references"
        job = Job(case, ranks, step, config.seed, config.hosts.model, scratch, references)
        checks = [check for check, shape in shapes.items() if shape == (ranks, step)]
        # A launch computes all of its references first, and keeps a user's model's in memory. The
        # model was accepted as fitting with one of them.
        return job, checks[:1] if config.hosts.model else checks

    def _launch(
        self, backend: Backend, job: Job, checks: list[str]
    ) -> Iterator[tuple[str, GroupReply]]:
        if job.ranks > (room := self._config.max_ranks):
            unit = "GPUs" if self._config.hosts.device == "cuda" else "ranks"
            reason = f"needs {job.ranks} {unit}, and this run has room for {room} ranks"
            yield from ((c, GroupReply(Outcome(status="untested", message=reason))) for c in checks)
            return
        try:
            group = self._begin(backend, job)
            if group is None:
                yield checks[0], GroupReply(self._broken[self._parent(job.case)], True, True)
                return
            replies = []
            for check, reply in self._direct(group, job, checks):
                replies.append(reply)
                yield check, reply
            # The case's other checks get a new process group. They keep the processes, as they
            # would have after a pass, if the exception left those undamaged.
            goes_on = len(replies) < len(checks) and not replies[-1].shared
            launcher = self._config.hosts.launcher
            group.dismiss(keep=launcher == "pool" or (launcher == "fork" and goes_on))
        except HostLost as lost:
            raise RunStopped(f"the ranks' parent was lost: {lost.args[0].message}") from None

    def _direct(
        self, group: RankGroup, job: Job, checks: list[str]
    ) -> Iterator[tuple[str, GroupReply]]:
        """Replies for at least one check. It stops where the rest need a new process group."""
        prepared = {}  # each check, and the seconds that its reference took
        for check in checks:
            reply = group.ask(Do("prepare", check), "reference")
            if not reply.raised:
                prepared[check] = reply.seconds
                continue
            yield check, reply
            if reply.shared or not group.intact:
                return
        grouped = any(self._suite.needs(job.case, check).grouped for check in prepared)
        if grouped:
            cpu_too = self._suite.placement_of(job.case).cpu_collectives
            join = Join(
                self._config.rendezvous.address, uuid.uuid4().hex, self._config.timeout, cpu_too
            )
            if failure := group.ask(join, "launch").outcome:
                failure.stage = "launch"
                if failure.status != "untested":
                    failure.status = "harness_error"
                yield from ((check, GroupReply(failure, True)) for check in prepared)
                return
        for check in prepared:
            reply = group.ask(Do("run", check), check)
            yield check, replace(reply, seconds=prepared[check] + reply.seconds)
            if reply.raised and (grouped or reply.shared or not group.intact):
                return

    def _parent(self, case: Case) -> _Parent:
        return case.backend, self._suite.placement_of(case).modules

    def _begin(self, backend: Backend, job: Job) -> RankGroup | None:
        """Ranks that have taken up the job, or None if the backend does not import."""
        name, failure = self._parent(job.case), None
        if name in self._broken:
            return None
        if name not in self._groups:
            # One backend's parent at a time, and the control's, which any red cell may call on.
            control = self._suite.roles.control
            stay = (backend.name, control)
            for other in [o for o in self._groups if o[0] not in stay and backend.name != control]:
                self._groups.pop(other).close()
            links = self._config.connect(
                self._config.host_spec(backend.locator, self._gpus, name[1])
            )
            self._groups[name] = RankGroup(links, self._stop, self._config.timeout)
            failure = self._groups[name].ready()
        if failure := failure or self._groups[name].begin(job).outcome:
            self._broken[name] = failure
            self._groups.pop(name).close()
        return self._groups.get(name)
