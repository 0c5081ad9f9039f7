"""The `qfsdp-matrix` program. Each command imports only what it needs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from qfsdp_matrix import arguments
from qfsdp_matrix.errors import RunStopped, UsageError
from qfsdp_matrix.settings import Execution, Selection


def _run(args: argparse.Namespace) -> int:
    from qfsdp_matrix.run import run

    selection, execution = arguments.settings(Selection, args), arguments.settings(Execution, args)
    return run(selection, execution, args.out, args.resume)


def _list(args: argparse.Namespace) -> int:
    from qfsdp_matrix.plan import cell_ids
    from qfsdp_matrix.session import Matrix

    for cell_id in cell_ids(Matrix(arguments.settings(Selection, args)).plan):
        print(cell_id)
    return 0


def _gate(args: argparse.Namespace) -> int:
    from qfsdp_matrix import gate, gate_text, results_file, waivers

    verdict = gate.judge(
        results_file.load(args.baseline),
        results_file.load(args.results),
        waivers.load(args.waivers) if args.waivers else [],
        only=[*args.only, *(f"{backend}/" for backend in args.backends)],
        strict=args.strict,
    )
    print(gate_text.render(verdict, markdown=args.format == "markdown"))
    if args.markdown:
        with args.markdown.open("a", encoding="utf-8") as file:
            print(gate_text.render(verdict, markdown=True), file=file)
    return int(verdict.failed)


def _report(args: argparse.Namespace) -> int:
    from qfsdp_matrix import results_file
    from qfsdp_matrix.report.files import write

    runs = [results_file.load(path) for path in args.results]
    for kind in args.format or ["html"]:
        print(write(runs, kind, args.out))
    return 0


def _merge(args: argparse.Namespace) -> int:
    from qfsdp_matrix.merge import merge_into

    print(merge_into(args.results, args.out))
    return 0


def _explain(args: argparse.Namespace) -> int:
    from qfsdp_matrix.explain import explain

    return explain(args.prefix, args.error, args.results or [])


def _doctor(args: argparse.Namespace) -> int:
    from qfsdp_matrix.doctor import doctor

    return doctor()


_COMMANDS = {
    "run": _run,
    "list": _list,
    "gate": _gate,
    "report": _report,
    "merge": _merge,
    "explain": _explain,
    "doctor": _doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a message may not fit the terminal's encoding
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        code = _COMMANDS[args.command](args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as in `list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, RunStopped, OSError) as error:
        print(f"qfsdp-matrix: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunStopped) else 2
    except KeyboardInterrupt:
        return 130
