"""Groups the cells that did not pass by their cause."""

import hashlib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from qfsdp_matrix.results import WORST_FIRST, Cell, Outcome, Results

_BUILD_STAGES = ("import", "reference", "quantize", "shard")
_VARYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\x1b\[[0-9;]*m", ""),
        (r", (?:arg_)?types=.*", ""),
        (r"\b(?:_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
        (r"\b(?!aten|torch)(?:\w+\.)+(?:weight|bias)\b", "weight"),
        (r"\b(?:torch\.)?float8_\w+|\b(?:c10::)?Float8_\w+", "FP8"),
        (r"\b(?:torch\.)?b?float(?:16|32|64)\b|\b(?:c10::)?(?:BFloat16|Half|[Ff]loat)\b", "FLOAT"),
        (r"\b(?:torch\.)?u?int\d+\b|\b(?:Char|Byte|(?:un)?signed char)\b", "INT"),
        (r"0x[0-9a-f]+|(?<![A-Za-z_\d])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?:x\d+)*", "N"),
        (r"[\[(](?:N(?:, ?)?)+[\])]", "[N]"),
        (r"\s+", " "),
    ]
]


def normalize(message: str, limit: int = 160) -> str:
    """A message's first line without its shapes, dtype widths, addresses and parameter names."""
    text = message.strip().partition("\n")[0]
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text[:limit].strip()


def symptom(outcome: Outcome) -> tuple[str, str, str]:
    """Equal for two outcomes that fail the same way, whatever the rank or the stage."""
    return outcome.status, outcome.cause or normalize(outcome.message), outcome.frame


def signature(cell: Cell) -> str:
    """The same for every cell of one cause, in every run."""
    if cell.status == "pass":
        return ""
    stage = cell.stage if cell.stage in _BUILD_STAGES else ""
    return hashlib.sha256(repr((cell.backend, stage, symptom(cell))).encode()).hexdigest()[:10]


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


def findings(cells: Iterable[Cell]) -> list[Finding]:
    """The worst status first and, within it, the finding with most cells."""
    groups = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: (cell.scenario != "base", cell.order == "after")):
        if cell.status != "pass":
            groups[cell.finding or signature(cell)].append(cell)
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
        source, _, layers = environment.model.partition(" --layers ")
        words += ["--model", source, *(["--layers", layers] if layers else [])]
    if results.run.seed:
        words += ["--seed", str(results.run.seed)]
    return shlex.join(words)
