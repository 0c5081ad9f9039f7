"""Runs the program on other revisions of some packages. The nox sessions call it."""

import argparse
import sys
from functools import partial
from pathlib import Path

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import children, distributions, pip
from qfsdp_matrix.releases.cache import Cache


def main() -> int:
    parser = argparse.ArgumentParser("python -m qfsdp_matrix.releases", allow_abbrev=False)
    add = parser.add_argument
    add(
        "--with",
        dest="revisions",
        nargs=2,
        metavar=("PACKAGE", "REVISION"),
        action="append",
        required=True,
        help="a version, a git URL (with @REF) or a checkout; may repeat",
    )
    add("--cache", metavar="DIR", type=Path, help="where releases are installed")
    add("command", nargs=argparse.REMAINDER, help="the arguments of qfsdp-matrix")
    args = parser.parse_args()
    children.interrupt_on_signals()
    say = partial(print, file=sys.stderr)
    try:
        revisions = [distributions.revision(*pair) for pair in args.revisions]
        with Cache(args.cache, say).packages(revisions) as packages:
            return children.program(args.command, packages, capture=False).returncode
    except pip.NotInstalled as error:
        say(f"{error.log}\nqfsdp-matrix: pip could not install these revisions: {error}")
    except (UsageError, OSError) as error:
        say(f"qfsdp-matrix: {error}")
    except KeyboardInterrupt:
        return 130
    return 2


if __name__ == "__main__":
    sys.exit(main())
