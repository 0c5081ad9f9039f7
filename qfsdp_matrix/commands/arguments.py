"""The command line's grammar. It imports nothing heavy, so that --help is instant."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from qfsdp_matrix.planning.settings import DEVICES, LAUNCHERS, PROFILES, Execution, Selection

FORMATS = ("html", "markdown", "csv", "junit", "record")
PURPOSES = ("inference", "lora", "training")
_Settings = TypeVar("_Settings", Selection, Execution)


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"\s*\d{1,12}\s*", text) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not (math.isfinite(value := float(text)) and 0 < value <= 86400):
        raise argparse.ArgumentTypeError("give a number of seconds above 0, at most 86400")
    return value


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise argparse.ArgumentTypeError("give K/N, with K from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


def _repeatable(add: Any, flag: str, dest: str, metavar: str, text: str, **more: Any) -> None:
    add(flag, dest=dest, metavar=metavar, help=text, action="append", default=[], **more)


def add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "selection", "An axis flag may repeat, and replaces the profile's choice for that axis."
    ).add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="a glob or a prefix of cell ids")
    add(
        "--profile",
        choices=PROFILES,
        default="default",
        help="a first look; one recipe of each backend; every recipe (default); every scenario too",
    )
    axis = partial(_repeatable, add)
    axis("--backend", "backends", "B", "such as torchao, bitsandbytes, modelopt or native")
    axis("--recipe", "recipes", "R", "such as nf4; `doctor` lists them")
    axis("--fsdp", "fsdp", "F", "fsdp1 or fsdp2")
    axis("--order", "orders", "O", "quantize `before` or `after` sharding")
    axis("--scenario", "scenarios", "S", "such as uneven, or several at once: mixed_bf16+recompute")
    axis("--check", "checks", "C", "such as forward or checkpoint; `op` for the op cells")
    axis("--adapter", "adapters", "FILE.py:CLASS", "your own adapter; alone unless --backend")
    axis("--world-size", "world_sizes", "N", "the number of ranks", type=int)
    add("--model", metavar="hf:NAME_OR_DIR|FILE.py:FACTORY", help="run the checks on your model")
    add("--layers", metavar="N", type=_whole(1, 1000), help="N layers, with random weights")
    add("--seed", metavar="N", type=_whole(0, 2**32 - 1), default=0, help="for weights and data")
    add("--split", metavar="K/N", type=_part, help="only the K-th of N even parts; see `merge`")


def add_execution(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("execution").add_argument
    add("--device", choices=DEVICES, default="auto", help="auto takes CUDA if there is a GPU")
    add("--launcher", choices=LAUNCHERS, default="auto", help="auto: fork on CPU, pool on CUDA")
    add("--jobs", metavar="N", type=_whole(1, 256), help="cases to run at once")
    add(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        help="for one stage of a check (default 120, or 600 with --model)",
    )


def settings(kind: type[_Settings], arguments: argparse.Namespace) -> _Settings:
    values = {field.name: getattr(arguments, field.name) for field in fields(kind)}
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(dict.fromkeys(value))
    return kind(**values)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="qfsdp-matrix",
        description="Does this quantization recipe work under FSDP, and is the result right?",
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    run = command("run", "run the matrix on real ranks")
    listing = command("list", "print the selected cell ids, one a line")
    for selecting in (run, listing):
        add_selection(selecting)
        add_execution(selecting)
    run.add_argument("--out", metavar="DIR", type=Path, default=Path("qfsdp-results"))
    run.set_defaults(forks=True)
    run.add_argument("--resume", action="store_true", help="finish the run in --out")
    run.add_argument(
        "--no-code", action="store_true", help="make no script for a finding, and no code to paste"
    )

    gate = command("gate", "fail if RESULTS is a regression from BASELINE")
    gate.add_argument("baseline", metavar="BASELINE", type=Path)
    gate.add_argument("results", metavar="RESULTS", type=Path)
    gate.add_argument("--waivers", metavar="FILE", type=Path, help="TOML: changes to excuse")
    gate.add_argument("--strict", action="store_true", help="fail on new passes too")
    _repeatable(gate.add_argument, "--only", "only", "PATTERN", "judge only these")
    _repeatable(gate.add_argument, "--backend", "backends", "B", "judge only these")
    gate.add_argument("--format", choices=("text", "markdown"), default="text")
    gate.add_argument("--markdown", metavar="FILE", type=Path, help="also append Markdown to FILE")
    gate.add_argument("--commits", metavar=("BASE", "HEAD"), nargs=2, help="to name in the verdict")

    report = command("report", "render one or several runs")
    merge = command("merge", "join the parts of a split run")
    for joining in (report, merge):
        joining.add_argument("results", metavar="RESULTS", type=Path, nargs="+")
        joining.add_argument("--out", metavar="DIR", type=Path, required=True)
    report.add_argument("--format", choices=FORMATS, action="append", help="default: html")

    explain = command("explain", "say whether a set-up works, or why a traceback happens")
    explain.add_argument("prefix", metavar="QUESTION", nargs="*", help="QLoRA FSDP2, or an id")
    explain.add_argument("--all", action="store_true", help="every row, and the evidence")
    explain.add_argument("--format", choices=("text", "json"), default="text")
    explain.add_argument("--error", metavar="FILE", help="a traceback; - for standard input")

    add = command("fix", "run your own job, and make its quantized model shard").add_argument
    add("job", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="such as torchrun train.py")

    add = command("audit", "run your own job, and say what is silently wrong in it").add_argument
    add("--steps", metavar="N", type=_whole(1, 1000), default=3, help="to watch (default 3)")
    add("--out", metavar="DIR", type=Path, help="default: qfsdp-audit. Alone, report on DIR again")
    add("job", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="such as torchrun train.py")

    recommend = command("recommend", "list the set-ups that work for a purpose, with their code")
    add = recommend.add_argument
    add("--for", dest="purpose", type=str.lower, choices=PURPOSES, required=True)
    add("--backend", metavar="B", help="such as bitsandbytes")
    add("--fsdp", metavar="F", help="fsdp1 or fsdp2")
    add("--scenario", metavar="S", help="such as accelerate or mixed_bf16; default: base")
    add("--format", choices=("text", "json"), default="text")
    add("--like", metavar="WORDS", help="a format, such as load_in_8bit; default: the best")
    add("--plain-torch", action="store_true", help="print code that needs no transformers")
    add("--all", action="store_true", help="list every set-up that works, with its code")

    add = command("bisect", "find the first release in which a cell's outcome changes").add_argument
    add("cell", metavar="CELL", help="one cell's id")
    add("package", metavar="PACKAGE", help="a backend, torch or a Hugging Face library")
    add("old", metavar="OLD", help="the earlier version")
    add("new", metavar="NEW", help="a later one, in which the outcome is another")
    add("--cache", metavar="DIR", type=Path, help="for releases; default: under XDG_CACHE_HOME")
    _repeatable(add, "--adapter", "adapters", "FILE.py:CLASS", "your own adapter")
    add("--model", metavar="hf:NAME_OR_DIR|FILE.py:FACTORY")
    add("--layers", metavar="N", type=_whole(1, 1000))
    add("--seed", metavar="N", type=_whole(0, 2**32 - 1))
    add("--device", choices=DEVICES)
    add("--timeout", metavar="SECONDS", type=seconds, help="this and the five above go to `run`")

    repro = command("repro", "write one cell as a Python file")
    repro.add_argument("cell", metavar="CELL")
    repro.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    _repeatable(repro.add_argument, "--adapter", "adapters", "FILE.py:CLASS", "your own adapter")
    repro.add_argument("--seed", metavar="N", type=_whole(0, 2**32 - 1), default=0)
    repro.add_argument("--whole", action="store_true", help="run the cell through this package")
    for asking in (explain, recommend, repro):
        text = "default: recorded runs"
        asking.add_argument("--results", metavar="RESULTS", type=Path, action="append", help=text)

    doctor = command("doctor", "show what is installed, and what can run here")
    doctor.set_defaults(forks=True, launcher="auto", device="auto")
    return root
