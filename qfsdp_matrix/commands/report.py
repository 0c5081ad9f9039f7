"""The `report` command."""

import argparse

from qfsdp_matrix.report import formats
from qfsdp_matrix.results import files


def main(args: argparse.Namespace) -> int:
    runs = [files.load(path) for path in args.results]
    for kind in args.format or ["html"]:
        print(formats.write(runs, kind, args.out))
    return 0
