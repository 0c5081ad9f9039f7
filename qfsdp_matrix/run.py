"""The `run` command."""

import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path

from qfsdp_matrix import output, plan, results_file, terminal
from qfsdp_matrix.errors import RunStopped, UsageError
from qfsdp_matrix.results import Results
from qfsdp_matrix.runner import nodes
from qfsdp_matrix.session import Matrix, Session, with_absolute_paths
from qfsdp_matrix.settings import Execution, Selection


def run(selection: Selection, execution: Execution, folder: Path, resume: bool) -> int:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the second is how CI and Slurm ask
        signal.signal(stop, signal.default_int_handler)
    if resume and selection == Selection():
        selection = output.saved_selection(folder) or selection
    selection = with_absolute_paths(selection)
    job = nodes.torchrun_job()
    matrix = Matrix(selection, job.size if job else 2)
    if job and job.rank:
        return nodes.serve(job, nodes.stack(matrix, execution.device))
    with ExitStack() as stack:
        out = stack.enter_context(output.Output(folder))
        cluster = None
        if job:
            cluster = stack.enter_context(closing(nodes.Cluster(job)))
            cluster.gather(nodes.stack(matrix, execution.device), out.scratch)
        session = Session(matrix, execution, out.scratch, cluster)
        results = session.empty_results()
        if resume and (folder / results_file.NAME).exists():
            results = _continued(results_file.load(folder), results, selection == Selection())
        elif archive := output.set_aside(folder):
            terminal.note(f"The earlier run in {folder} was moved to {archive}")
        out.start(results, selection)
        try:
            _fill(results, session, out)
        except KeyboardInterrupt:
            terminal.note(_how_to_resume("Interrupted", results, folder))
            return 130
        except RunStopped as reason:
            terminal.note(_how_to_resume(f"The run stopped: {reason}", results, folder))
            return 1
    terminal.summary(results)
    terminal.note(f"Results: {folder / results_file.NAME}\nReport:  {folder / output.PAGE}")
    return int(any(cell.status == "harness_error" for cell in results.cells))


def _fill(results: Results, session: Session, out: output.Output) -> None:
    done = {cell.id for cell in results.cells}
    todo = {
        case: left
        for case, checks in session.matrix.plan.items()
        if not results.complete and (left := [c for c in checks if case.cell(c) not in done])
    }
    order = {cell_id: i for i, cell_id in enumerate(plan.cell_ids(session.matrix.plan))}
    started = time.monotonic()
    try:
        total = len(done) + len(plan.cell_ids(todo))
        with terminal.progress(len(done), total) as advance, closing(session.cells(todo)) as cells:
            for cell in cells:
                out.add(results, cell)
                advance(cell)
        results.complete = len(results.cells) == results.run.planned
    finally:
        results.cells.sort(key=lambda cell: order.get(cell.id, 0))
        results.run.seconds = round(results.run.seconds + time.monotonic() - started, 1)
        out.publish(results)


def _continued(earlier: Results, fresh: Results, nothing_selected: bool) -> Results:
    """The earlier results, if the rest would be run on the same stack and plan."""
    changes = earlier.environment.differences(fresh.environment)
    if earlier.complete and nothing_selected and not changes:
        return earlier
    changes += [
        f"{name} was edited"
        for name, digest in fresh.run.files.items()
        if earlier.run.files.get(name, digest) != digest
    ]
    if changes:
        raise UsageError(
            f"cannot resume, since the stack has changed: {'; '.join(changes)}."
            " Run without --resume to start again"
        )
    for field, what in (("plan", "selection of cells"), ("split", "--split"), ("seed", "--seed")):
        if getattr(earlier.run, field) != getattr(fresh.run, field):
            raise UsageError(
                f"cannot resume, since the earlier run had another {what}."
                " Repeat its arguments, or give --resume and --out alone"
            )
    return earlier


def _how_to_resume(reason: str, results: Results, folder: Path) -> str:
    return (
        f"{reason}. {len(results.cells)} of {results.run.planned} cells are saved in {folder};"
        " add --resume to finish."
    )
