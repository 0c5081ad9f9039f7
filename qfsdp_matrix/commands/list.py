"""The `list` command."""

import argparse

from qfsdp_matrix.commands import arguments
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Selection


def main(args: argparse.Namespace) -> int:
    for cell_id in cell_ids(Matrix(arguments.settings(Selection, args)).plan):
        print(cell_id)
    return 0
