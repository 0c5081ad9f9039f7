"""What must be said beside a pass, in the same words everywhere."""

from collections.abc import Iterable

from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.notes import gpu_warnings, processor_note
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.results.cells import Cell, Results

EMULATED = "its kernels were emulated; a GPU's have further rules, such as sizes that divide by 16"
OF_THE_MODEL = "of the model is quantized"
ON_GPUS = "on GPUs, where FSDP2 changes its quantized weights"
_MOST = 0.7  # an output head and an embedding that stay float leave more than this


def of_cell(cell: Cell, results: Results) -> list[str]:
    """The limits of what one cell shows."""
    said = []
    if cell.status == "pass" and cell.backend != results.run.roles.control:
        if isinstance(share := cell.metrics.get("quantized_fraction"), float) and share < _MOST:
            said.append(f"only {share:.0%} {OF_THE_MODEL}")
        if isinstance(reach := cell.metrics.get("quantizable_fraction"), float) and reach < _MOST:
            said.append(f"the saving is judged on the {reach:.0%} of the weights in Linear layers")
    if cell.status == "pass" and cell.metrics.get("emulated"):
        said.append(EMULATED)
    if isinstance(workaround := cell.metrics.get("workaround"), str):
        said.append(workaround)
    if results.environment.device == "cpu" and (note := processor_note(cell)):
        said.append(note)
    if results.environment.device == "cpu" and cell.status == "pass":
        said += gpu_warnings(cell)
    return said


def of_cells(cells: Iterable[Cell], results: Results) -> list[str]:
    return list(dict.fromkeys(text for cell in cells for text in of_cell(cell, results)))


def silent(assessment: Assessment) -> str:
    """Where the set-up is wrong with no error. Empty if it is nowhere."""
    own = assessment.case.scenario
    here = [cell.check for cell in assessment.silent if cell.scenario == own]
    # Of the other scenarios, those that do more than repeat a fault of this one.
    known = {cell.finding for cell in assessment.silent if cell.scenario == own} - {""}
    rest = (cell for cell in assessment.silent if cell.scenario != own)
    other = [cell.scenario or "" for cell in rest if cell.finding not in known]
    other = [name for name in other if assessment.roles.gpu not in name.split("+")]
    places = [ON_GPUS] * bool(assessment.gpu_fault)
    places += [f"in {words.some(here)}"] * bool(here) + [f"under {words.some(other)}"] * bool(other)
    return f"wrong with no error {', and '.join(places)}" if places else ""
