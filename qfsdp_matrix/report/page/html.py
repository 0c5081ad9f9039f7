"""The report as one static page. Its script draws every view from the data embedded in it."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from qfsdp_matrix.report import pivot
from qfsdp_matrix.report.page.data import PageData
from qfsdp_matrix.report.text import stack_line
from qfsdp_matrix.results.cells import Results

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(runs: Sequence[Results]) -> str:
    """The page opens on the first run."""
    plain = pivot.overview(runs[0].cells).to_html(border=0, index_names=False)
    template = _TEMPLATES.get_template("page.html")
    return template.render(data=PageData(runs).whole(), stack=stack_line(runs[0]), plain=plain)
