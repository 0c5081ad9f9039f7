"""Groups the cells that did not pass by their cause."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from qfsdp_matrix.analysis.notes import note_for
from qfsdp_matrix.analysis.words import some
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results
from qfsdp_matrix.results.signatures import by_signature, named


@dataclass(frozen=True)
class Finding:
    signature: str
    cells: list[Cell]
    """The simplest first."""

    @property
    def example(self) -> Cell:
        return self.cells[0]

    def scripted(self, results: Results) -> Cell:
        """The cell whose script these results hold, or should."""
        return next((cell for cell in self.cells if cell.id in results.scripts), self.example)


def findings(results: Results, cells: Iterable[Cell] | None = None) -> list[Finding]:
    """Of a run, or of some of its cells: the worst status first, and then the most cells."""
    groups = by_signature(results.cells if cells is None else cells, results.run.roles)
    return sorted(
        (finding for group in groups.items() for finding in _by_cause(*group)),
        key=lambda f: (WORST_FIRST.index(f.example.status), -len(f.cells), f.signature),
    )


def _by_cause(signature: str, cells: list[Cell]) -> Iterator[Finding]:
    """Cells can fail in the same words for causes that the notes tell apart."""
    causes: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        causes[note.cause if (note := note_for(cell)) else ""].append(cell)
    for place, (cause, own) in enumerate(causes.items()):
        yield Finding(named(signature, cause) if place else signature, own)


def titles(found: Sequence[Finding]) -> dict[str, str]:
    """By signature. Each says what was seen, and as much of where as sets it apart."""
    parts = {finding.signature: _title_parts(finding) for finding in found}
    chosen = {signature: own[:1] for signature, own in parts.items()}
    for level in range(1, max(map(len, parts.values()), default=0)):
        twins = defaultdict(list)
        for signature, title in chosen.items():
            twins[tuple(title)].append(signature)
        for group in twins.values():
            if len({parts[signature][level] for signature in group}) > 1:
                for signature in group:
                    chosen[signature] += filter(None, [parts[signature][level]])
    return {s: t[0] + (f" ({'; '.join(t[1:])})" if t[1:] else "") for s, t in chosen.items()}


def _title_parts(finding: Finding) -> list[str]:
    cell, cells = finding.example, finding.cells
    said = re.sub(r", (arg_)?types=.*", "", cell.summary) or cell.status
    return [
        f"{cell.blame or cell.backend}: {said if len(said) <= 170 else said[:167] + '...'}",
        some(c.recipe for c in cells),
        some(f"{c.fsdp}/{c.order}" if c.fsdp else "ops" for c in cells),
        some(c.scenario for c in cells),
        some(c.check for c in cells),
        cell.frame,
        finding.signature,
    ]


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
