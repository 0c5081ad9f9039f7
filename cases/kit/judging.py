"""Runs a check's two halves."""

from dataclasses import replace
from typing import Any, NamedTuple

from . import building
from .check import Check
from .setups import Setup
from .verdict import NOT_FINITE, Verdict


class Reference(NamedTuple):
    expected: Any
    rounding: float = 0.0
    failure: str = ""
    """What the mixed-precision reference raised, if `expected` is the float model's in its place.

    It only imitates the policy, so that proves nothing. The whole check still runs, and can raise.
    """


def run_reference(check: Check, setup: Setup, raised: type[Exception]) -> Reference:
    """`raised` is what comes out of `setup.under_test` when the code inside fails."""
    setup = setup.for_reference(check.gradients)
    try:
        with setup.under_test():
            return Reference(check.expect(setup), building.rounding(setup))
    except raised as error:
        if not setup.param_dtype:
            raise
        failure = repr(error.__cause__ or error)
    expected = check.expect(replace(setup, stand_in=True))
    # A check that expects nothing compares sharded models, so its verdict needs no reference.
    return Reference(expected, failure="" if expected is None else failure)


def judge(check: Check, setup: Setup, against: Reference, verdict: Verdict) -> Verdict:
    """`verdict` as the check has filled it in, unless the reference cannot support one."""
    if against.rounding:
        setup = replace(setup, rounding=against.rounding)
    check.verify(setup, against.expected, verdict)
    if against.failure:
        reason = f"it runs, but no mixed-precision reference does: {against.failure}"
    elif setup.param_dtype and against.expected is not None and verdict.cause == NOT_FINITE:
        reason = f"only an imitation of the policy overflowed: {verdict.message}"
    else:
        return verdict
    return Verdict("untested", message=reason)
