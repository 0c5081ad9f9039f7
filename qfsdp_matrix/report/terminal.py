"""What a run shows in the terminal: progress, then the matrix and the causes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.report import pivot
from qfsdp_matrix.report.text import caveat_lines, plural, printable, stack_line
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results

_STYLES = {
    "pass": "green",
    "wrong": "bold white on red",
    "harness_error": "bold white on magenta",
    "unsupported": "yellow",
    "untested": "dim",
}
_MOST_FINDINGS = 25
_QUIET_SECONDS = 10


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 120
    return console


def note(text: str) -> None:
    _console().print(printable(text))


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

    found = findings(results)
    # Each status gets room, so that a long list of one kind cannot push out the others.
    shown = Counter[str]()
    room = max(_MOST_FINDINGS // len({f.example.status for f in found} or {""}), 1)
    for finding in found:
        cell = finding.example
        shown[cell.status] += 1
        if shown[cell.status] <= room:
            more = f" and {len(finding.cells) - 1} more" if finding.cells[1:] else ""
            stage = f" at {cell.stage}" if cell.stage else ""
            cause = printable(finding.summary if finding.cells[1:] else cell.message)
            console.print(
                Text(cell.status, _style(cell.status)) + Text(f"{stage}: {cell.id}{more}")
            )
            console.print("    " + cause.partition("\n")[0][:200])
    if hidden := sum(max(count - room, 0) for count in shown.values()):
        console.print(f"... and {hidden} more causes, in the report")
    counts = Counter(cell.status for cell in results.cells)
    tally = ", ".join(
        f"{counts[status]} {status}" for status in WORST_FIRST[::-1] if counts[status]
    )
    console.print(f"\n{plural(len(results.cells), 'cell')} in {results.run.seconds:.0f} s: {tally}")


def _matrix(results: Results) -> Table:
    """Short of room, the squares wrap. Names stay whole, since some differ only at the end."""
    grid = pivot.overview(results.cells)
    table = Table(Column("recipe", no_wrap=True), box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for setup in grid.columns:
        table.add_column(setup.replace(" ", "\n"), overflow="fold")
    for backend, rows in grid.groupby(lambda name: name.partition("/")[0], sort=False):
        table.add_row(Text(backend, "bold"))
        for name, squares in rows.iterrows():
            styled = (Text(square, _style(square.partition(" ")[0])) for square in squares)
            table.add_row(f" {name.partition('/')[2]}", *styled)
    return table


def _style(status: str) -> str:
    return _STYLES.get(status, "red" if status in WORST_FIRST else "dim")
