"""Small pieces of text that every output shares. A backend's message must stay text in each."""

import re
from collections.abc import Collection

from qfsdp_matrix.analysis.works import partly_quantized
from qfsdp_matrix.results.cells import Cell, Environment, Results
from qfsdp_matrix.results.ids import Case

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


def stack_line(results: Results) -> str:
    """The device first, so that a CPU result never reads as a GPU one."""
    environment = results.environment
    packages = [f"{n} {v}" for n, v in environment.packages.items() if n != "qfsdp-matrix"]
    model = [f"model {environment.model}"] if environment.model else []
    return f"{device_name(environment)}: {', '.join([*packages, *model])}"


def coverage(share: float) -> str:
    return f"only {share:.0%} of the model is quantized"


def coverage_lines(results: Results, cases: Collection[Case] | None = None) -> list[str]:
    """One for each recipe and scenario in which a pass covers much less than the model."""
    lines = {
        f"{case.backend}/{case.recipe} in {case.scenario}: {coverage(share)}": None
        for case, share in partly_quantized(results).items()
        if cases is None or case in cases
    }
    return list(lines)


def without_fsdp(cell: Cell) -> str:
    """What was seen of a failure on the unsharded model. Empty if it was not tried."""
    if cell.status in ("pass", "untested", "harness_error"):
        return ""
    if cell.stage in ("import", "reference") or cell.fsdp is None:
        return "it fails too"
    return _WITHOUT_FSDP[cell.without_fsdp]
