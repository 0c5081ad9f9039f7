"""The `qfsdp-matrix` program. Each command imports only what it needs."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from qfsdp_matrix.commands import arguments
from qfsdp_matrix.errors import RunStopped, UsageError, moved_in_torch
from qfsdp_matrix.runner import lifetime


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a message may not fit the terminal's encoding
    if "job" not in args:  # a user's job gets its own environment
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        if argv is None:  # the process is ours alone
            lifetime.collect_rarely()
            atexit.register(gc.freeze)  # a last collection over torch takes most of a second
            if "forks" in args and args.launcher in ("auto", "fork") and args.device != "cuda":
                from qfsdp_matrix.runner import links

                links.start_fork_server()  # first, so that it loads torch while this process does
        command = importlib.import_module(f"qfsdp_matrix.commands.{args.command}")
        code: int = command.main(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as in `list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, RunStopped, OSError) as error:
        print(f"qfsdp-matrix: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunStopped) else 2
    except (ImportError, AttributeError) as error:
        if not (reason := moved_in_torch(error)):
            raise
        print(f"qfsdp-matrix: harness_error: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
