"""Saves results together with their page."""

from pathlib import Path

from qfsdp_matrix.report.page import html
from qfsdp_matrix.results.cells import Results
from qfsdp_matrix.results.folder import PAGE, Output, set_aside


def publish(results: Results, out: Output) -> None:
    out.save(results)
    (out.folder / PAGE).write_text(html.render([results]), encoding="utf-8")


def publish_anew(results: Results, folder: Path) -> list[str]:
    """Publish in a folder that may hold an earlier run, and return what to say of that one."""
    with Output(folder) as out:
        moved = set_aside(folder)
        publish(results, out)
    return [moved] if moved else []
