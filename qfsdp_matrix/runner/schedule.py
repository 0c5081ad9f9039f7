"""Spreads a plan's cases over workers."""

import multiprocessing
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from qfsdp_matrix.planning.plan import Plan
from qfsdp_matrix.results.cells import Cell
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.runner.run_config import RunConfig, deal_gpus
from qfsdp_matrix.runner.worker import Worker
from qfsdp_matrix.suite import Suite

_WORTH_AN_IMPORT = 8  # cases left, for a second worker to load the same backend


class _Backlog:
    """Keeps a worker on one backend, since changing costs an import."""

    def __init__(self, plan: Plan) -> None:
        self._lock = threading.Lock()
        self._cases: dict[str, deque[Case]] = {}
        for case in plan:
            self._cases.setdefault(case.backend, deque()).append(case)
        self._untouched = deque(self._cases)

    def take(self, backend: str | None) -> Case | None:
        with self._lock:
            if backend is None or not self._cases[backend]:
                if self._untouched:
                    backend = self._untouched.popleft()
                else:
                    backend = max(self._cases, key=lambda name: len(self._cases[name]))
                    if len(self._cases[backend]) < _WORTH_AN_IMPORT:
                        return None
            return self._cases[backend].popleft()


def rounds(
    plan: Plan, suite: Suite, gpus: Sequence[str], jobs: int
) -> Iterator[tuple[Plan, list[list[str]]]]:
    """The plan in parts, each with a set of GPUs for as many workers as its cells leave room for.

    A worker's ranks stay on their GPUs, so the sets can change only between parts.
    """
    parts: dict[int, Plan] = {}
    launches: dict[int, set[int]] = {}
    for case, checks in plan.items():
        for check in checks:
            own = suite.launches(case, check)
            workers = len(deal_gpus(gpus, jobs, own))
            parts.setdefault(workers, {}).setdefault(case, []).append(check)
            launches.setdefault(workers, set()).update(own)
    for workers in sorted(parts, reverse=True):
        yield parts[workers], deal_gpus(gpus, jobs, list(launches[workers]))


def execute(
    plan: Plan,
    config: RunConfig,
    suite: Suite,
    cells_of: Callable[[Worker, Case, list[str]], Iterator[Cell]],
    gpu_sets: Sequence[Sequence[str]],
) -> Generator[Cell, None, None]:
    """Cells as they finish, from one worker for each set of GPUs. Closing it ends every rank."""
    if not plan:
        return
    backlog = _Backlog(plan)
    # Each cell and, last from each worker, its future.
    finished: queue.SimpleQueue[Cell | Future[None]] = queue.SimpleQueue()
    stop, stopper = multiprocessing.Pipe(duplex=False)

    def work(gpus: Sequence[str]) -> None:
        with closing(Worker(config, suite, gpus, stop)) as worker:
            case = None
            while case := backlog.take(case.backend if case else None):
                for cell in cells_of(worker, case, plan[case]):
                    finished.put(cell)

    # On the way out, closing `stopper` interrupts the workers, and the pool then waits for them.
    with stop, ThreadPoolExecutor(len(gpu_sets)) as pool, stopper:
        for gpus in gpu_sets:
            pool.submit(work, gpus).add_done_callback(finished.put)
        for _ in gpu_sets:
            while isinstance(item := finished.get(), Cell):
                yield item
            item.result()  # raises what the worker did
