"""Runs one case at a time, with a new process group after any check that raised."""

import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from qfsdp_matrix.errors import RunStopped
from qfsdp_matrix.planning.plugins import Backend
from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.runner.crew import Answer, Crew, HostLost
from qfsdp_matrix.runner.messages import Do, Join
from qfsdp_matrix.runner.site import Site
from qfsdp_matrix.suite import Job, Suite

_Parent = tuple[str, tuple[str, ...]]
"""A backend, and what else its ranks' parent imports. An import can change a backend's results."""


class Worker:
    def __init__(self, site: Site, suite: Suite, gpus: Sequence[str], stop: Connection) -> None:
        self._site, self._suite, self._gpus, self._stop = site, suite, gpus, stop
        self._crews: dict[_Parent, Crew] = {}
        self._broken: dict[_Parent, Outcome] = {}
        """Backends that do not import."""

    def run(self, backend: Backend, case: Case, checks: list[str]) -> Iterator[tuple[str, Outcome]]:
        """Each check's outcome as it is observed. Exhaust it before the next call."""
        scratch = self._site.scratch / uuid.uuid4().hex
        pending = dict.fromkeys(checks, 0)  # the launch that each check has reached
        spent = dict.fromkeys(checks, 0.0)
        since = time.monotonic()
        while pending:
            job, batch = self._next_launch(case, pending, scratch)
            for check, answer in self._launch(backend, job, batch):
                assert answer.outcome
                spent[check] += time.monotonic() - since
                pending[check] += 1
                more = pending[check] < len(self._suite.launches(case, check))
                if not (more and answer.outcome.status == "pass"):
                    # The others would build the same model, and fail in the same place.
                    everyone = answer.shared and job.step == 0
                    for name in [c for c in pending if c == check or (everyone and not pending[c])]:
                        del pending[name]
                        seconds = round(spent[name], 3)
                        yield name, answer.outcome.model_copy(update={"seconds": seconds})
                since = time.monotonic()
        shutil.rmtree(scratch, ignore_errors=True)

    def import_failure(self, backend: Backend) -> Outcome | None:
        case = Case(backend.name, next(iter(backend.recipes)))
        scratch = self._site.scratch
        if crew := self._begin(backend, Job(case, 1, 0, 0, None, scratch, scratch)):
            crew.dismiss(keep=False)
        return self._broken.get(self._parent(case))

    def close(self) -> None:
        while self._crews:
            self._crews.popitem()[1].close()

    def _next_launch(
        self, case: Case, pending: dict[str, int], scratch: Path
    ) -> tuple[Job, list[str]]:
        """The first pending check's launch, and every check that can share it."""
        shapes = {
            check: (self._suite.launches(case, check)[step], step)
            for check, step in pending.items()
        }
        ranks, step = min(shapes.values(), key=lambda shape: shape[1])
        site = self._site
        job = Job(case, ranks, step, site.seed, site.model, scratch, site.scratch / "references")
        return job, [check for check, shape in shapes.items() if shape == (ranks, step)]

    def _launch(
        self, backend: Backend, job: Job, checks: list[str]
    ) -> Iterator[tuple[str, Answer]]:
        if job.ranks > self._site.max_ranks:
            unit = "GPUs" if self._site.device == "cuda" else "ranks"
            reason = (
                f"needs {job.ranks} {unit}, and this run has room for {self._site.max_ranks} ranks"
            )
            yield from ((c, Answer(Outcome(status="untested", message=reason))) for c in checks)
            return
        try:
            crew = self._begin(backend, job)
            if crew is None:
                yield checks[0], Answer(self._broken[self._parent(job.case)], True, True)
                return
            answers = []
            for check, answer in self._direct(crew, job, checks):
                answers.append(answer)
                yield check, answer
            # The case's other checks get a new group. They keep the processes, as they would have
            # after a pass, if the exception left those undamaged.
            goes_on = len(answers) < len(checks) and not answers[-1].shared
            launcher = self._site.launcher
            crew.dismiss(keep=launcher == "pool" or (launcher == "fork" and goes_on))
        except HostLost as lost:
            raise RunStopped(f"the ranks' parent was lost: {lost.args[0].message}") from None

    def _direct(self, crew: Crew, job: Job, checks: list[str]) -> Iterator[tuple[str, Answer]]:
        """Answers for at least one check. It stops where the rest need a new group."""
        prepared = []
        for check in checks:
            answer = crew.ask(Do("prepare", check), "reference")
            if not answer.raised:
                prepared.append(check)
                continue
            yield check, answer
            if answer.shared or not crew.intact:
                return
        grouped = any(self._suite.needs(job.case, check).grouped for check in prepared)
        if grouped:
            cpu_too = self._suite.placement_of(job.case).cpu_collectives
            join = Join(
                self._site.rendezvous.address, uuid.uuid4().hex, self._site.timeout, cpu_too
            )
            if failure := crew.ask(join, "launch").outcome:
                failure.stage = "launch"
                if failure.status != "untested":
                    failure.status = "harness_error"
                yield from ((check, Answer(failure, True)) for check in prepared)
                return
        for check in prepared:
            answer = crew.ask(Do("run", check), check)
            yield check, answer
            if answer.raised and (grouped or answer.shared or not crew.intact):
                return

    def _parent(self, case: Case) -> _Parent:
        return case.backend, self._suite.placement_of(case).modules

    def _begin(self, backend: Backend, job: Job) -> Crew | None:
        """Ranks that have taken up the job, or None if the backend does not import."""
        name, failure = self._parent(job.case), None
        if name in self._broken:
            return None
        if name not in self._crews:
            # One backend's parent at a time, and the control's, which any red cell may call on.
            control = self._suite.roles.control
            stay = (backend.name, control)
            for other in [o for o in self._crews if o[0] not in stay and backend.name != control]:
                self._crews.pop(other).close()
            links = self._site.connect(self._site.host_spec(backend.locator, self._gpus, name[1]))
            self._crews[name] = Crew(links, self._stop, self._site.timeout)
            failure = self._crews[name].ready()
        if failure := failure or self._crews[name].begin(job).outcome:
            self._broken[name] = failure
            self._crews.pop(name).close()
        return self._crews.get(name)
