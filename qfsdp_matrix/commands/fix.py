"""The `fix` command: becomes the user's job, with `shardable.enable()` in each Python of it."""

import argparse
import os
import shutil
import signal
from typing import NoReturn

from qfsdp_matrix import startup
from qfsdp_matrix.errors import UsageError


def main(args: argparse.Namespace) -> NoReturn:
    command = args.job[1:] if args.job[:1] == ["--"] else args.job
    if not command:
        raise UsageError("give the job after --, as in: fix -- torchrun train.py")
    if shutil.which(command[0]) is None:
        raise UsageError(f"cannot run {command[0]!r}: there is no such program")
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores, and exec would pass on
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, startup.environment(QFSDP_FIX="1"))
