"""What a run shows in the terminal: progress, then the matrix, and what it found in plain words."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from qfsdp_matrix.analysis import questions, words
from qfsdp_matrix.analysis.findings import Finding, findings
from qfsdp_matrix.analysis.table import Table, worst
from qfsdp_matrix.report import pivot, text
from qfsdp_matrix.report.answers import rows
from qfsdp_matrix.report.text import caveat_lines, one_line, plural, printable, stack_line
from qfsdp_matrix.results.cells import LOUD, RED, Cell, Results

_STYLES = {
    "pass": "green",
    "wrong": "bold white on red",
    "harness_error": "bold white on magenta",
    "unsupported": "yellow",
} | dict.fromkeys(LOUD, "red")
_MOST_OF_A_KIND = 4
_MOST_ROWS = 4
_QUIET_SECONDS = 10


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 120
    return console


def note(line: str) -> None:
    _console().print(printable(line))


@contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[Cell], None]]:
    """A bar on a terminal; elsewhere a line for each new recipe, or after a silence."""
    console = _console()
    if console.is_terminal:
        rest = Column(ratio=1, no_wrap=True)  # a long id gives way, so the bar keeps still
        label = TextColumn("{task.description}", markup=False, table_column=rest)
        columns = BarColumn(16), MofNCompleteColumn(), TimeElapsedColumn(), label
        with Progress(
            *columns, console=console, transient=True, refresh_per_second=4, expand=True
        ) as bar:
            task = bar.add_task("starting", total=total, completed=done)
            yield lambda cell: bar.update(task, advance=1, description=cell.id)
        return
    seen, last = set(), time.monotonic()

    def line(cell: Cell) -> None:
        nonlocal done, last
        done += 1
        recipe = cell.backend, cell.recipe
        if recipe not in seen or done == total or time.monotonic() > last + _QUIET_SECONDS:
            print(f"[{done}/{total}] {cell.id}: {cell.status}", flush=True)
            seen.add(recipe)
            last = time.monotonic()

    yield line


def summary(results: Results) -> None:
    console = _console()
    console.print(f"\n{stack_line(results)}\n", style="bold")
    console.print(_matrix(results), soft_wrap=False)
    console.print("Each square has its worst status and, if not all, how many cells have it.\n")
    if limits := caveat_lines(results):
        console.print(printable("\n".join(limits)) + "\n", style="yellow")

    if errors := [f for f in findings(results) if f.example.status in RED]:
        console.print(printable("\n".join(_causes(errors))))
    count = plural(len(results.cells), "cell")
    console.print(f"\n{count} in {results.run.seconds:.0f} s: {text.tally(results.cells)}")
    console.print(printable(what_it_found(results)))


def _causes(found: list[Finding]) -> Iterator[str]:
    """The worst few of each status, so that a long list of one cannot push out the others."""
    for status in dict.fromkeys(finding.example.status for finding in found):
        own = [finding for finding in found if finding.example.status == status]
        for finding in own[:_MOST_OF_A_KIND]:
            cell = finding.example
            yield text.heading(finding)
            yield "    " + one_line(cell.summary if finding.cells[1:] else cell.message)
        if hidden := own[_MOST_OF_A_KIND:]:
            yield f"... and {plural(len(hidden), 'more cause')} of {status}, in the report"


def what_it_found(results: Results) -> str:
    """The worst few rows of the table, of the most used formats."""
    table = Table(results)
    places = words.most_used_first(recipe for recipe, _ in table.setups)
    ran = dict.fromkeys(table.setup_of(case) for case in table.assessments)
    simplest = sorted(ran, key=lambda setup: (len(setup.options), places.index(setup.recipe)))
    red = [row for row in map(table.row, simplest) if worst(row.marks).is_red]
    plain = [row for row in red if len(row.setup.options) == len(red[0].setup.options)]
    reply = questions.in_order(questions.Question(), plain)
    if not reply.rows:
        return ""
    fix = f"\nTo run a job with fix:  {rows.FIX}" if any(row.fixed for row in plain) else ""
    return f"\nAmong what it found:\n{rows.grid(reply.rows[:_MOST_ROWS], table)}{fix}"


def _matrix(results: Results) -> Grid:
    """Short of room, the squares wrap. Names stay whole, since some differ only at the end."""
    grid = pivot.overview(results.cells)
    table = Grid(Column("recipe", no_wrap=True), box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for setup in grid.columns:
        table.add_column(setup.replace(" ", "\n"), overflow="fold")
    for backend, own in grid.groupby(lambda name: name.partition("/")[0], sort=False):
        table.add_row(Text(backend, "bold"))
        for name, squares in own.iterrows():
            styled = (
                Text(square, _STYLES.get(square.partition(" ")[0], "dim")) for square in squares
            )
            table.add_row(f" {name.partition('/')[2]}", *styled)
    return table
