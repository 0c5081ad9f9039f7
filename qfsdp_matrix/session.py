"""Everything between a selection and its cells. The CLI and the pytest plug-in both use it."""

import hashlib
import multiprocessing
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

import psutil

from qfsdp_matrix import environment, ids, plan, registry
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.ids import CONTROL, Case
from qfsdp_matrix.results import Cell, Results, RunInfo
from qfsdp_matrix.runner import links, schedule, site
from qfsdp_matrix.runner.judge import Judge
from qfsdp_matrix.runner.nodes import Cluster
from qfsdp_matrix.runner.worker import Worker
from qfsdp_matrix.settings import Execution, Selection
from qfsdp_matrix.suite import ModelSpec

_MAX_DEFAULT_JOBS = 8


def with_absolute_paths(selection: Selection) -> Selection:
    model = selection.model
    if model and model.startswith("hf:") and (folder := Path(model[3:]).expanduser()).is_dir():
        model = f"hf:{folder.resolve()}"
    return replace(
        selection,
        adapters=tuple(map(registry.absolute, selection.adapters)),
        model=model and registry.absolute(model),
    )


class Matrix:
    """The backends and the plan for a selection. Making one starts no process."""

    def __init__(self, selection: Selection, world_size: int = 2) -> None:
        if selection.layers and not selection.model:
            raise UsageError("--layers needs --model hf:NAME_OR_DIR")
        self.selection = selection
        self.suite = registry.suite()
        self.backends = registry.installed()
        self.given = registry.given(selection.adapters, self.backends)
        self.backends |= self.given
        self.model = ModelSpec(selection.model, selection.layers) if selection.model else None
        planner = plan.Planner(self.suite, self.backends, bool(self.model), world_size)
        whole = planner.plan(replace(selection, backends=selection.backends or tuple(self.given)))
        self.digest = ids.digest(plan.cell_ids(whole))
        self.plan = plan.split(whole, *selection.split) if selection.split else whole

    def launches(self) -> list[int]:
        """The sizes of the process groups that the plan needs."""
        cells = ((case, check) for case, checks in self.plan.items() for check in checks)
        return sorted({size for cell in cells for size in self.suite.launches(*cell)})

    def file_digests(self) -> dict[str, str]:
        sources = [*self.selection.adapters, self.selection.model or ""]
        files = filter(None, map(registry.file_of, sources))
        return {file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files}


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
        hub = ["transformers"] if matrix.model and matrix.model.source.startswith("hf:") else []
        self.environment = environment.describe(device, matrix.backends.values(), hub)
        self.environment.adapters = {
            name: registry.public_name(backend.source) for name, backend in matrix.given.items()
        }
        gpus = site.visible_gpus() if device == "cuda" else []
        self.site = site.Site(
            device,
            launcher,
            execution.timeout or (600.0 if matrix.model else 120.0),
            matrix.selection.seed,
            matrix.model,
            scratch,
            site.Rendezvous(cluster.address if cluster else site.LOOPBACK),
            max_ranks=len(gpus) or site.MAX_CPU_RANKS,
            scenarios=frozenset(case.scenario for case in matrix.plan if case.scenario),
        )
        if matrix.model:
            self._inspect_model(matrix.model)
        if cluster:
            limit = cluster.size * (1 if gpus else site.MAX_CPU_RANKS)
            self.site = replace(self.site, max_ranks=limit, connect=cluster.connect)
            self.gpu_sets = [gpus]
        elif gpus:
            self.gpu_sets = site.deal_gpus(gpus, execution.jobs or len(gpus), matrix.launches())
            if len(gpus) == 1 and max(matrix.launches(), default=1) > 1:
                self._share_the_gpu()
        else:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
            default = 1 if matrix.model else min(max(cores // 2, min(cores, 2)), _MAX_DEFAULT_JOBS)
            self.gpu_sets = [[] for _ in range(execution.jobs or default)]
        self.judge = Judge(matrix.suite, matrix.backends, self.environment)

    def empty_results(self) -> Results:
        selection = self.matrix.selection
        run = RunInfo(
            date=date.today().isoformat(),
            profile=selection.profile,
            seed=selection.seed,
            launcher=self.site.launcher,
            nodes=self._cluster.nodes if self._cluster else 1,
            plan=self.matrix.digest,
            planned=len(plan.cell_ids(self.matrix.plan)),
            split=selection.split,
            files=self.matrix.file_digests(),
        )
        return Results(complete=False, environment=self.environment, run=run, cells=[])

    def cells(self, todo: plan.Plan) -> Generator[Cell, None, None]:
        return schedule.execute(todo, self.site, self.matrix.suite, self.judge, self.gpu_sets)

    @contextmanager
    def worker(self, index: int = 0, at: site.Site | None = None) -> Iterator[Worker]:
        """A worker for the calling thread, for those who choose the cases themselves."""
        stop, stopper = multiprocessing.Pipe(duplex=False)
        worker = Worker(at or self.site, self.matrix.suite, self.gpu_sets[index], stop)
        with stop, stopper, closing(worker):
            yield worker

    def _inspect_model(self, model: ModelSpec) -> None:
        suite, nodes = self.matrix.suite, self._cluster.nodes if self._cluster else 1
        loads = set()
        for case, checks in self.matrix.plan.items():
            recipe = self.matrix.backends[case.backend].recipes[case.recipe]
            for check in checks:
                here = min(-(-max(suite.launches(case, check)) // nodes), self.site.max_ranks)
                loads.add((here, suite.check(case, check).bytes_per_parameter(recipe)))
        free = psutil.virtual_memory().available
        self.environment.model = suite.inspect_model(model, loads, free)

    def _share_the_gpu(self) -> None:
        """Put two ranks on the only GPU if the control can run so; otherwise use world size 1."""
        shared = replace(self.site, max_ranks=2, share_gpu=True, model=None)
        control = self.matrix.backends[CONTROL]
        case = Case(CONTROL, next(iter(control.recipes)), "fsdp2", "before", "base", 2)
        with self.worker(at=shared) as worker:
            outcomes = dict(worker.run(control, case, ["backward"]))
        if outcomes["backward"].status == "pass":
            self.site = replace(shared, model=self.site.model)
            self.environment.ranks_per_gpu = 2
        else:
            self.matrix = Matrix(self.matrix.selection, world_size=1)
