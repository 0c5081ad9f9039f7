"""The `gate` command."""

import argparse

from qfsdp_matrix.gate import policy, text, waivers
from qfsdp_matrix.results import files


def main(args: argparse.Namespace) -> int:
    decision = policy.decide(
        files.load(args.baseline),
        files.load(args.results),
        waivers.load(args.waivers) if args.waivers else [],
        only=[*args.only, *(f"{backend}/" for backend in args.backends)],
        strict=args.strict,
    )
    print(text.render(decision, args.format == "markdown", args.commits))
    if args.markdown:
        with args.markdown.open("a", encoding="utf-8") as file:
            print(text.render(decision, True, args.commits), file=file)
    return 2 if decision.cannot_tell else int(decision.failed)
