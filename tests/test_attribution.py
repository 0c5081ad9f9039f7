"""Whose fault a red outcome is, given what the control and the simpler cases did. No rank runs."""

from dataclasses import replace

import pytest

from qfsdp_matrix.analysis.attribution import Attribution
from qfsdp_matrix.results.cells import Outcome, Roles
from qfsdp_matrix.results.ids import Case


def error(stage, message="KeyError: 1", frame="torch/a.py:f"):
    return Outcome(status="error", stage=stage, message=message, frame=frame)


def cell_for(outcome, control, base=None, unsharded=None):
    def observe(case, checks):
        if case.backend == "control":
            seen = control if case.scenario == "odd" else None
        else:
            seen = (
                unsharded
                if case.fsdp == "unsharded"
                else {"odd": outcome, "base": base}[case.scenario]
            )
        return ((check, seen or Outcome(status="pass")) for check in checks)

    def control_for(case):
        return replace(case, backend="control")

    attribution = Attribution(observe, control_for, lambda case, check: (), Roles())
    [cell] = attribution.cells(Case("mine", "int8", "fsdp1", "before", "odd", 2), ["forward"])
    return cell


OTHER = error("shard", "ValueError: the platform")


@pytest.mark.parametrize(
    ("outcome", "control", "more", "status"),
    [
        (error("shard"), None, {}, "error"),
        (error("shard"), error("shard"), {}, "untested"),
        (error("shard"), OTHER, {}, "untested"),
        (error("forward"), OTHER, {}, "untested"),
        (error("quantize"), OTHER, {}, "error"),
        (error("shard", frame="mine/layer.py:f"), OTHER, {}, "error"),
        (error("shard"), OTHER, {"base": error("shard")}, "error"),
        (error("shard"), OTHER, {"unsharded": error("shard")}, "error"),
        (Outcome(status="wrong", cause="off"), OTHER, {}, "wrong"),
    ],
)
def test_a_backend_is_blamed_only_for_what_is_shown_to_be_its_own(outcome, control, more, status):
    assert cell_for(outcome, control, **more).status == status


@pytest.mark.parametrize(
    ("unsharded", "seen"),
    [
        (None, "runs"),
        (error("forward"), "fails alike"),
        (OTHER, "fails otherwise"),
        (Outcome(status="untested"), None),
    ],
)
def test_the_unsharded_run_is_recorded(unsharded, seen):
    assert cell_for(error("forward"), None, unsharded=unsharded).without_fsdp == seen
