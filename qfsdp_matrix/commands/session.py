"""Everything between a selection and its cells. The CLI and the pytest plug-in both use it."""

import multiprocessing
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import psutil

from qfsdp_matrix import locators
from qfsdp_matrix.analysis.attribution import Attribution
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning import plan
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Execution
from qfsdp_matrix.results import privacy
from qfsdp_matrix.results.cells import Cell, Outcome, Results, RunInfo
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.runner import environment, links, run_config, schedule
from qfsdp_matrix.runner.messages import HostSpec
from qfsdp_matrix.runner.nodes import Cluster
from qfsdp_matrix.runner.observer import Observer
from qfsdp_matrix.runner.worker import Worker
from qfsdp_matrix.suite import ModelSpec

_MAX_DEFAULT_JOBS = 8


class Session:
    """A matrix on this machine, or on a cluster: what can run, and where."""

    def __init__(
        self, matrix: Matrix, execution: Execution, scratch: Path, cluster: Cluster | None = None
    ) -> None:
        device = environment.choose_device(execution.device)
        launcher = execution.launcher
        if launcher == "auto":
            launcher = "pool" if device == "cuda" else "fork"
        if (device, launcher) == ("cuda", "fork"):
            raise UsageError("a process that has used CUDA cannot be forked; use --launcher pool")
        links.start_quiet_tracker()
        self.matrix, self._cluster = matrix, cluster
        self.environment = environment.describe(device, matrix.distributions())
        self.environment.adapters = {
            name: locators.public_name(backend.locator) for name, backend in matrix.given.items()
        }
        self._gpus = gpus = run_config.visible_gpus() if device == "cuda" else []
        self._jobs = execution.jobs or len(gpus)
        scenarios = frozenset(name for case in matrix.plan for name in case.scenarios)
        self.config = run_config.RunConfig(
            HostSpec(device, launcher, matrix.model, scratch, scenarios),
            execution.timeout or (600.0 if matrix.model else 120.0),
            matrix.selection.seed,
            run_config.Rendezvous(cluster.address if cluster else run_config.LOOPBACK),
            max_ranks=len(gpus) or run_config.MAX_CPU_RANKS,
        )
        if matrix.model:
            self._inspect_model(matrix.model)
        if cluster:
            limit = cluster.size * (1 if gpus else run_config.MAX_CPU_RANKS)
            self.config = replace(self.config, max_ranks=limit, connect=cluster.connect)
            self.gpu_sets = [gpus]
        elif gpus:
            self.gpu_sets = run_config.deal_gpus(gpus, self._jobs, matrix.launches())
            if len(gpus) == 1 and max(matrix.launches(), default=1) > 1:
                self._share_the_gpu()
        else:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
            default = 1 if matrix.model else min(max(cores // 2, min(cores, 2)), _MAX_DEFAULT_JOBS)
            self.gpu_sets = [[] for _ in range(execution.jobs or default)]
        self._observer = Observer(matrix.suite, matrix.backends, self.environment)

    def empty_results(self) -> Results:
        selection = self.matrix.selection
        run = RunInfo(
            date=date.today().isoformat(),
            profile=selection.profile,
            seed=selection.seed,
            launcher=self.config.hosts.launcher,
            nodes=self._cluster.nodes if self._cluster else 1,
            plan=self.matrix.digest,
            planned=len(plan.cell_ids(self.matrix.plan)),
            split=selection.split,
            files=self.matrix.file_digests(),
            suite=self.matrix.suite.version,
            checks=self.matrix.check_versions(),
            dropped=self.matrix.dropped(),
            roles=self.matrix.suite.roles,
            packages=self.matrix.packages(),
            recipes=self.matrix.claims(),
        )
        return Results(complete=False, environment=self.environment, run=run, cells=[])

    def cells(self, todo: plan.Plan) -> Generator[Cell, None, None]:
        suite = self.matrix.suite
        rounds = [(todo, self.gpu_sets)]
        if self._gpus and not self._cluster:
            rounds = list(schedule.rounds(todo, suite, self._gpus, self._jobs))
        for part, gpu_sets in rounds:
            yield from schedule.execute(part, self.config, suite, self.cells_of, gpu_sets)

    def cells_of(self, worker: Worker, case: Case, checks: list[str]) -> Iterator[Cell]:
        suite = self.matrix.suite
        attribution = Attribution(
            partial(self._observer.observe, worker),
            self.matrix.control_for,
            lambda case, check: suite.needs(case, check).explained_by,
            suite.roles,
            suite.whose_on_any_machine,
            suite.can_run,
        )
        for cell in attribution.cells(case, checks):
            if self._cluster:  # a rank knows only its own node's name
                cell.message = privacy.without(self._cluster.hosts, cell.message)
                cell.traceback = privacy.without(self._cluster.hosts, cell.traceback)
            yield cell

    @contextmanager
    def worker(self, index: int = 0, at: run_config.RunConfig | None = None) -> Iterator[Worker]:
        """A worker for the calling thread, for those who choose the cases themselves."""
        stop, stopper = multiprocessing.Pipe(duplex=False)
        worker = Worker(at or self.config, self.matrix.suite, self.gpu_sets[index], stop)
        with stop, stopper, closing(worker):
            yield worker

    def try_the_control(self, worker: Worker, ranks: int) -> Outcome:
        """One training step of a float model, which shows whether ranks can run here at all."""
        suite = self.matrix.suite
        control, check = self.matrix.backends[suite.roles.control], suite.smoke_check
        recipe = next(iter(control.recipes))
        case = Case(control.name, recipe, "fsdp2", "before", suite.roles.scenario, ranks)
        return dict(worker.run(control, case, [check]))[check]

    def _inspect_model(self, model: ModelSpec) -> None:
        suite, nodes = self.matrix.suite, self._cluster.nodes if self._cluster else 1
        loads = set()
        for case, checks in self.matrix.plan.items():
            recipe = self.matrix.backends[case.backend].recipes[case.recipe]
            for check in checks:
                here = min(-(-max(suite.launches(case, check)) // nodes), self.config.max_ranks)
                loads.add((here, suite.needs(case, check).bytes_per_parameter[recipe.trainable]))
        free = psutil.virtual_memory().available
        self.environment.model = suite.inspect_model(model, loads, free)

    def _share_the_gpu(self) -> None:
        """Put two ranks on the only GPU if the control can run so; otherwise use world size 1."""
        hosts = replace(self.config.hosts, share_gpu=True)
        shared = replace(self.config, hosts=hosts, max_ranks=2)
        with self.worker(at=replace(shared, hosts=replace(hosts, model=None))) as worker:
            outcome = self.try_the_control(worker, 2)
        if outcome.status == "pass":
            self.config = shared
            self.environment.ranks_per_gpu = 2
        else:
            self.matrix = Matrix(self.matrix.selection, world_size=1)
