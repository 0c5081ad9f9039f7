"""The `merge` command."""

import argparse

from qfsdp_matrix.commands.publishing import publish_anew
from qfsdp_matrix.report.text import plural
from qfsdp_matrix.results import files
from qfsdp_matrix.results.merging import merge


def main(args: argparse.Namespace) -> int:
    parts = {path: files.load(path) for path in args.results}
    merged = merge(parts)
    lines = publish_anew(merged, args.out)
    lines.append(f"{plural(len(merged.cells), 'cell')} merged into {args.out / files.NAME}")
    if not merged.complete:
        have = {part.run.split for part in parts.values() if part.run.split and part.complete}
        count = max((part.run.split[1] for part in parts.values() if part.run.split), default=0)
        absent = [f"{k}/{count}" for k in range(1, count + 1) if (k, count) not in have]
        lines.append(
            f"Marked unfinished: {', '.join(absent[:20]) or 'a part'} missing or unfinished"
        )
    print("\n".join(lines))
    return 0
