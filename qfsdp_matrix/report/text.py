"""Small pieces of text that every output shares. A backend's message must stay text in each."""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable

from qfsdp_matrix.analysis.caveats import OF_THE_MODEL, of_cell
from qfsdp_matrix.analysis.findings import Finding
from qfsdp_matrix.analysis.stacks import versions
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Environment, Results

_WITHOUT_FSDP = {
    "runs": "the same check runs with no error",
    "fails alike": "it fails too",
    "fails otherwise": "the same check fails, in another way",
    None: "",
}


def printable(text: str) -> str:
    """Without control characters, which move a cursor and are illegal in XML."""
    return re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", "", text)


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def code(text: str, limit: int = 200) -> str:
    """A Markdown code span, inside which no link, mention or HTML is live."""
    line = one_line(text, limit)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"


def device_name(environment: Environment) -> str:
    if environment.device != "cuda":
        # Statuses are known to turn on this feature, which must not be taken for a release's doing.
        return "CPU only" + " with AVX512-BF16" * ("avx512_bf16" in environment.cpu_features)
    shared = ", two ranks on one GPU" if environment.ranks_per_gpu == 2 else ""
    return f"GPU ({environment.gpu or 'CUDA'}){shared}"


def stack_line(results: Results, cells: Collection[Cell] | None = None) -> str:
    """The device first, so that a CPU result never reads as a GPU one. It names only what ran."""
    environment = results.environment
    packages = [f"{name} {version}" for name, version in versions(results, cells).items()]
    model = [f"model {environment.model}"] if environment.model else []
    return f"{device_name(environment)}: {', '.join([*packages, *model])}".removesuffix(": ")


def labelled(rows: Iterable[tuple[str, str]], column: int = 19) -> str:
    """Each text beside its label, wrapped. A command or a link stays on one line, to be copied."""
    lines = []
    for label, text in rows:
        first = f"  {label + ':':<{column - 3}} " if label else ""
        if text.startswith(("qfsdp-matrix ", "https:")):
            lines.append(first + one_line(text, 1000))
            continue
        wrapper = textwrap.TextWrapper(
            100,
            first,
            " " * (column if label else 2),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in printable(text).splitlines():
            lines += wrapper.wrap(line)
            wrapper.initial_indent = wrapper.subsequent_indent
    return "\n".join(lines)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def tally(cells: Iterable[Cell]) -> str:
    counts = Counter(cell.status for cell in cells)
    return ", ".join(f"{counts[status]} {status}" for status in WORST_FIRST[::-1] if counts[status])


def heading(finding: Finding) -> str:
    cell, others = finding.example, len(finding.cells) - 1
    more = f" and {plural(others, 'more cell')}" if others else ""
    return f"{cell.status}{f' at {cell.stage}' if cell.stage else ''}: {cell.id}{more}"


def unfinished(results: Results) -> str:
    """Empty for a run that is complete."""
    ran, planned = len(results.cells), results.run.planned
    count = f"{ran:,} of {planned:,} cells" if planned else plural(ran, "cell")
    return "" if results.complete else f"This run is unfinished: {count} ran."


def caveat_lines(results: Results) -> list[str]:
    """What limits the run's passes, with the recipes that it holds for."""
    recipes: dict[str, dict[str, None]] = {}
    for cell in results.cells:
        for text in of_cell(cell, results) if cell.status == "pass" else ():
            where = f" in {cell.scenario}" * (OF_THE_MODEL in text)  # each has its own model
            recipes.setdefault(text, {})[f"{cell.backend}/{cell.recipe}{where}"] = None
    return [f"{', '.join(names)}: {text}" for text, names in recipes.items()]


def needed_by(cell: Cell) -> str:
    """For an op cell: what in FSDP depends on the op. Empty if the run did not record that."""
    part = cell.metrics.get("needed_by")
    return f"{part}; see docs/tensor-subclass.md" if part else ""


def without_fsdp(cell: Cell) -> str:
    """What was seen of a failure on the unsharded model. Empty if it was not tried."""
    if cell.status in ("pass", "untested", "harness_error"):
        return ""
    if cell.stage in ("import", "reference") or cell.fsdp is None:
        return "it fails too"
    return _WITHOUT_FSDP[cell.without_fsdp]
