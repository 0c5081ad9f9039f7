"""Groups the cells that did not pass by their cause."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results
from qfsdp_matrix.results.signatures import by_signature


@dataclass(frozen=True)
class Finding:
    signature: str
    cells: list[Cell]
    """The simplest first."""

    @property
    def example(self) -> Cell:
        return self.cells[0]

    @property
    def summary(self) -> str:
        return self.example.cause or self.example.message.strip().partition("\n")[0]


def findings(results: Results, cells: Iterable[Cell] | None = None) -> list[Finding]:
    """Of a run, or of some of its cells: the worst status first, and then the most cells."""
    groups = by_signature(results.cells if cells is None else cells, results.run.roles)
    return sorted(
        (Finding(*group) for group in groups.items()),
        key=lambda f: (WORST_FIRST.index(f.example.status), -len(f.cells), f.signature),
    )


def rerun_command(cell: Cell, results: Results) -> str:
    environment = results.environment
    words = ["qfsdp-matrix", "run", cell.id, "--device", environment.device]
    if cell.backend in environment.adapters:
        words += ["--adapter", environment.adapters[cell.backend]]
    if environment.model:
        model, _, layers = environment.model.partition(" --layers ")
        words += ["--model", model, *(["--layers", layers] if layers else [])]
    if results.run.seed:
        words += ["--seed", str(results.run.seed)]
    return shlex.join(words)
