"""The gathered full state dict holds all that the unsharded one does, with the same values."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from .. import building, tensors
from ..check import Check
from ..setups import Setup
from ..torch_private import tree_leaves
from ..verdict import Verdict, tolerance

Contents = dict[str, dict[str, Any]]
"""For each key, the plain tensors and simple values that its entry is made of."""


def contents(state: Mapping[str, Any]) -> Contents:
    found: Contents = {}
    for key, entry in state.items():
        parts = found[key] = {}
        for index, item in enumerate(tree_leaves(entry)):
            prefix = f"[{index}]" if index else ""
            if not isinstance(item, Tensor):
                parts[prefix] = item if isinstance(item, int | float | str | bytes) else None
            elif (floats := tensors.master(item)) is not None:
                parts[prefix] = floats.to("cpu", copy=True)
            else:
                parts |= {prefix + path: leaf for path, leaf in tensors.snapshot(item).items()}
    return found


def expect(setup: Setup) -> tuple[Contents, set[str]]:
    whole = contents(building.reference(setup).model.state_dict())
    floats = building.float_model(setup).model.state_dict()
    packed = {
        key
        for key, value in floats.items()
        if isinstance(entry := whole.get(key, {}).get(""), Tensor) and entry.shape != value.shape
    }
    return whole, packed


def verify(setup: Setup, expected: tuple[Contents, set[str]], verdict: Verdict) -> None:
    wanted, packed = expected
    subject = building.sharded(setup)
    with setup.under_test():
        actual = contents(subject.driver.full_state_dict(setup, subject.model))
    if not (setup.process.rank and subject.driver.gathers_on_rank0_only):
        compare(verdict, "the state dict", actual, wanted, packed)


def compare(
    verdict: Verdict, name: str, actual: Contents, wanted: Contents, packed: Collection[str] = ()
) -> None:
    if missing := [key for key in wanted if key not in actual]:
        detail = f"{len(missing)} of {len(wanted)} are missing, such as {missing[0]}"
        verdict.wrong(f"{name} lacks entries", detail)
    cause = f"{name} holds other values"
    for key in sorted(wanted.keys() & actual.keys()):
        for path, value in wanted[key].items():
            got, what = actual[key].get(path), key + path
            if path not in actual[key]:
                verdict.wrong(f"{name} holds another kind of tensor", f"it has no {what}")
            elif not (isinstance(value, Tensor) and isinstance(got, Tensor)):
                if type(got) is not type(value) or got != value:
                    verdict.wrong(cause, f"{what} is {got!r}, not {value!r}")
            elif tensors.same_bits(got, value):
                continue
            elif (got.dtype, got.shape) != (value.dtype, value.shape):
                forms = [f"{t.dtype} {list(t.shape)}" for t in (got, value)]
                verdict.wrong(cause, f"{what} is {forms[0]}, not {forms[1]}")
            elif value.is_floating_point() and value.itemsize > 1 and key not in packed:
                # Calibrated statistics may have been summed in another order.
                verdict.compare(cause, what, got, value, tolerance(value.dtype, reordered=False))
            else:
                unlike = (got.double() != value.double()).double().mean()
                verdict.wrong(cause, f"{unlike:.0%} of the codes of {what} differ")


CHECK = Check(expect, verify, explained_by=("forward",))
