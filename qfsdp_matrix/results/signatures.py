"""What makes two failures the same one. A cell stores its signature as `finding`."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache

from qfsdp_matrix.results.cells import Cell, Outcome, Roles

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


@lru_cache(2**14)
def normalize(message: str, limit: int = 160) -> str:
    """A message's first line without its shapes, dtype widths, addresses and parameter names."""
    text = message.strip().partition("\n")[0]
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text[:limit].strip()


def symptom(outcome: Outcome) -> tuple[str, str, str]:
    """Equal for two outcomes that fail the same way, whatever the rank or the stage."""
    return outcome.status, outcome.cause or normalize(outcome.message), outcome.frame


def signature(cell: Cell, scope: str = "") -> str:
    """The same for every cell of one cause, in every run. `scope` tells like causes apart."""
    if cell.status == "pass":
        return ""
    stage = cell.stage if cell.stage in _BUILD_STAGES and not cell.blame else ""
    return named(cell.blame or cell.backend, stage, symptom(cell), *filter(None, [scope]))


def named(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def by_signature(cells: Iterable[Cell], roles: Roles) -> dict[str, list[Cell]]:
    """The cells that did not pass, with the simplest set-up first in each group."""
    groups: dict[str, list[Cell]] = {}
    for cell in sorted(cells, key=lambda c: (c.scenario != roles.scenario, c.order == "after")):
        if cell.status != "pass":
            groups.setdefault(cell.finding or signature(cell), []).append(cell)
    return groups
