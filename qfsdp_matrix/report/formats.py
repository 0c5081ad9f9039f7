"""The `report` command's files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.report import exports, html
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Results

_FORMATS: dict[str, tuple[str, Callable[[Sequence[Results]], str]]] = {
    "html": ("index.html", html.render),
    "markdown": ("report.md", exports.markdown),
    "csv": ("report.csv", exports.csv),
    "junit": ("junit.xml", exports.junit),
}


def write(runs: Sequence[Results], kind: str, folder: Path) -> Path:
    if kind == "record" and len(runs) > 1:
        raise UsageError("a record holds one run; give one RESULTS")
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "record":
        files.save_record(runs[0], file := folder / "record.json")
        return file
    name, render = _FORMATS[kind]
    # The byte order mark tells a spreadsheet that the file is UTF-8.
    encoding = "utf-8-sig" if kind == "csv" else "utf-8"
    (folder / name).write_text(render(runs), encoding=encoding, newline="")
    return folder / name
