"""Which cases may share a reference."""

from dataclasses import dataclass, replace

import pytest

from qfsdp_adapters.control import Control
from qfsdp_cases import scenarios
from qfsdp_cases.kit.setups import Process, Setup, Sharding
from qfsdp_cases.trials import reference_key
from qfsdp_matrix.results.ids import Case

CONTROL = Control(), Control.recipes[0]


@dataclass(frozen=True)
class Extended(Setup):
    number: int = 0
    function: object = print


def key(scenario="base", fsdp="fsdp2", order="before", gradients=False, rank=0, **new_fields):
    case = Case("mine", "int8", fsdp, order, scenario, 2)
    plain = Extended(*CONTROL, Process(rank), Sharding(fsdp, order))
    setup = replace(scenarios.apply(case.scenarios, plain), **new_fields)
    return reference_key(setup.for_reference(gradients), plain, case)


def test_cases_that_differ_only_in_their_sharding_share_one():
    assert key() == key(rank=1) == key(fsdp="fsdp1") == key(order="after") == key("recompute")


@pytest.mark.parametrize(
    "scenario", ["tied", "same_data", "mixed_bf16", "mixed_dtypes", "inductor"]
)
def test_a_scenario_that_changes_the_reference_has_its_own(scenario):
    assert key(scenario) != key()
    assert key(scenario) == key(scenario, rank=1)


@pytest.mark.parametrize("repacks", [True, False])
def test_shardable_has_its_own_where_the_cpu_repacks_weights(repacks, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": repacks})
    assert (key("shardable") != key()) == repacks


def test_what_the_reference_imitates_counts():
    assert key(gradients=True) != key(fsdp="fsdp1", gradients=True)
    assert key("mixed_bf16") != key("mixed_bf16", order="after")


def test_a_new_field_counts_without_being_listed():
    assert key(number=1) != key()
    assert key() != key(function=len) != key("recompute", function=abs)


def test_a_reference_cannot_read_the_rest_of_the_sharding():
    setup = scenarios.apply(["hsdp", "rank0_load", "recompute"], Setup(*CONTROL))
    assert setup.for_reference(gradients=True).sharding == Sharding()
