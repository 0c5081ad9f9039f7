"""The `report` command."""

import argparse

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.report.exports import formats
from qfsdp_matrix.report.page import html
from qfsdp_matrix.results import files

# The byte order mark tells a spreadsheet that the file is UTF-8.
_FORMATS = {
    "html": ("index.html", html.render, "utf-8"),
    "markdown": ("report.md", formats.markdown, "utf-8"),
    "csv": ("report.csv", formats.csv, "utf-8-sig"),
    "junit": ("junit.xml", formats.junit, "utf-8"),
}


def main(args: argparse.Namespace) -> int:
    runs, kinds = [files.load(path) for path in args.results], args.format or ["html"]
    if "record" in kinds and len(runs) > 1:
        raise UsageError("a record holds one run; give one RESULTS")
    args.out.mkdir(parents=True, exist_ok=True)
    for kind in kinds:
        if kind == "record":
            files.save_record(runs[0], file := args.out / "record.json")
        else:
            name, render, encoding = _FORMATS[kind]
            (file := args.out / name).write_text(render(runs), encoding=encoding, newline="")
        print(file)
    return 0
