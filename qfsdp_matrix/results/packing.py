"""Stores texts that share most of their lines, as scripts do, with each line once."""

from collections.abc import Mapping
from itertools import groupby


def pack(texts: Mapping[str, str], lines: dict[str, int]) -> dict[str, str]:
    """Each text as runs of line numbers, such as `0-12 40 13-15`. `lines` gains the new ones."""
    packed = {}
    for name in sorted(texts):
        numbers = [lines.setdefault(line, len(lines)) for line in texts[name].split("\n")]
        runs = (
            [n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])
        )
        packed[name] = " ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return packed


def unpack(packed: Mapping[str, str], lines: list[str]) -> dict[str, str]:
    def text(runs: str) -> str:
        ends = (run.split("-") for run in runs.split())
        return "\n".join("\n".join(lines[int(e[0]) : int(e[-1]) + 1]) for e in ends)

    return {name: text(runs) for name, runs in packed.items()}
