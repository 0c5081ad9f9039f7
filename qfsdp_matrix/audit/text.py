"""The report: a line for each check, and for a failure what it leads to and what to do."""

import textwrap
from typing import Any

_COUNTED = ("fail", "warn", "unknown", "pass")


def report(audit: dict[str, Any]) -> str:
    statuses = [check["status"] for check in audit["checks"].values()]
    counts = [f"{statuses.count(status)} {status}" for status in _COUNTED if status in statuses]
    unit = "steps" if audit.get("trained", True) or not audit["steps"] else "forwards"
    watched = f"{unit} watched: {audit['steps']}, ranks: {audit['ranks']}"
    lines = [f"qfsdp-matrix audit: {', '.join(counts)} ({watched})"]
    for name, check in audit["checks"].items():
        status = "FAIL" if check["status"] == "fail" else check["status"]
        lines += _wrapped(f"  {status:<8}{name:<12}", check["reason"])
        if "cure" in check:
            lines += _wrapped("    where:", _where(check)) if "ranks" in check else []
            lines += _wrapped("    so:", check["effect"])
            lines += _wrapped("    do:", check["cure"])
            if check["finding"]:
                lines.append(f"{'    known:':<22}qfsdp-matrix explain {check['finding']}")
    return "\n".join(lines + textwrap.wrap(audit.get("gap") or "", 110, break_on_hyphens=False))


def _where(check: dict[str, Any]) -> str:
    ranks, names = check["ranks"], check.get("tensors", [])[:1]
    on = f"on rank{'s' * (len(ranks) > 1)} {_and_more([str(r) for r in ranks[:2]], len(ranks))}"
    return f"{_and_more(names, check['count'])}, {on}" if names else on


def _and_more(shown: list[str], count: int) -> str:
    return ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        110,
        initial_indent=label.ljust(22),
        subsequent_indent=" " * 22,
        break_long_words=False,
        break_on_hyphens=False,
    )
