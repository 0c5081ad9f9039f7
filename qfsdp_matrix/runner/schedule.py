"""Spreads a plan's cases over workers."""

import multiprocessing
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

from qfsdp_matrix.planning.plan import Plan
from qfsdp_matrix.results.cells import Cell
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.runner.run_config import RunConfig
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


def execute(
    plan: Plan,
    config: RunConfig,
    suite: Suite,
    cells_of: Callable[[Worker, Case, list[str]], Iterator[Cell]],
    gpu_sets: Sequence[Sequence[str]],
) -> Generator[Cell, None, None]:
    """Cells as they finish, from one worker for each set of GPUs. Closing it ends every rank."""
    backlog = _Backlog(plan)
    finished: queue.SimpleQueue[Cell | BaseException | None] = queue.SimpleQueue()
    stop, stopper = multiprocessing.Pipe(duplex=False)

    def work(gpus: Sequence[str]) -> None:
        worker = Worker(config, suite, gpus, stop)
        try:
            case = None
            while case := backlog.take(case.backend if case else None):
                for cell in cells_of(worker, case, plan[case]):
                    finished.put(cell)
        except BaseException as error:
            finished.put(error)
        finally:
            worker.close()
            finished.put(None)

    threads = [threading.Thread(target=work, args=(gpus,)) for gpus in gpu_sets if plan]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            while (item := finished.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item
    finally:
        stopper.close()
        for thread in threads:
            if thread.is_alive():
                thread.join()
        stop.close()
