"""The `run` command."""

import argparse
import signal
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from qfsdp_matrix.commands import arguments
from qfsdp_matrix.commands.generated_code import add_code
from qfsdp_matrix.commands.publishing import publish
from qfsdp_matrix.commands.session import Session
from qfsdp_matrix.errors import RunStopped, UsageError
from qfsdp_matrix.planning import plan
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Execution, Selection
from qfsdp_matrix.report.answers import terminal
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Results
from qfsdp_matrix.results.folder import PAGE, SELECTION, Output, set_aside
from qfsdp_matrix.runner import nodes

_AS_JSON = TypeAdapter(Selection)
_FIXED = {
    "suite": "version of the suite",
    "checks": "version of a check",
    "plan": "selection of cells",
    "split": "--split",
    "seed": "--seed",
}


def main(args: argparse.Namespace) -> int:
    selection, execution = arguments.settings(Selection, args), arguments.settings(Execution, args)
    folder, resume = args.out, args.resume
    for stop in (signal.SIGINT, signal.SIGTERM):  # the second is how CI and Slurm ask
        signal.signal(stop, signal.default_int_handler)
    if resume and selection == Selection():
        with suppress(OSError, ValidationError):  # take what the unfinished run was asked for
            selection = _AS_JSON.validate_json((folder / SELECTION).read_bytes())
    job = nodes.torchrun_job()
    matrix = Matrix(selection, job.size if job else 2)
    if job and job.rank:
        return nodes.serve(job, nodes.stack(matrix, execution.device))
    with ExitStack() as stack:
        out = stack.enter_context(Output(folder))
        cluster = None
        if job:
            cluster = stack.enter_context(closing(nodes.Cluster(job)))
            cluster.gather(nodes.stack(matrix, execution.device), out.scratch)
        session = Session(matrix, execution, out.scratch, cluster)
        results = session.empty_results()
        if resume and (folder / files.NAME).exists():
            results = _continued(files.load(folder), results, selection == Selection())
        elif moved := set_aside(folder):
            terminal.note(moved)
        out.start(results, _AS_JSON.dump_json(matrix.selection))
        try:
            _fill(results, session, out, not args.no_code)
        except KeyboardInterrupt:
            terminal.note(_how_to_resume("Interrupted", results, folder))
            return 130
        except RunStopped as reason:
            terminal.note(_how_to_resume(f"The run stopped: {reason}", results, folder))
            return 1
    terminal.summary(results)
    terminal.note(f"\nResults: {folder / files.NAME}\nReport:  {folder / PAGE}")
    if selection.profile == "quick":
        terminal.note("For every format: qfsdp-matrix run. For yours: add --model hf:NAME.")
    return int(any(cell.status == "harness_error" for cell in results.cells))


def _fill(results: Results, session: Session, out: Output, code: bool) -> None:
    done = {cell.id for cell in results.cells}
    todo = {
        case: left
        for case, checks in session.matrix.plan.items()
        if not results.complete and (left := [c for c in checks if case.cell(c) not in done])
    }
    order = {cell_id: i for i, cell_id in enumerate(plan.cell_ids(session.matrix.plan))}
    put_in_order = partial(results.cells.sort, key=lambda cell: order.get(cell.id, 0))
    started = time.monotonic()
    try:
        total = len(done) + len(plan.cell_ids(todo))
        with terminal.progress(len(done), total) as advance, closing(session.cells(todo)) as cells:
            for cell in cells:
                out.add(results, cell)
                advance(cell)
        results.complete = len(results.cells) == results.run.planned
        if code:
            put_in_order()
            for problem in add_code(results, session.matrix):
                terminal.note(problem)
    finally:
        put_in_order()
        results.run.seconds = round(results.run.seconds + time.monotonic() - started, 1)
        publish(results, out)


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
    for field, what in _FIXED.items():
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
