"""Which cells a command line selects, and what it says of one that is wrong."""

import subprocess
import sys
from itertools import pairwise

import pytest

from product import TOY, program, recorded

NF4 = "torchao/nf4/fsdp2/before"


@pytest.fixture
def listed(cli):
    return lambda *arguments: cli("list", *arguments).split()


def test_profiles_nest(listed):
    smoke, default, full = (set(listed("--profile", p)) for p in ("smoke", "default", "full"))
    assert smoke < default < full
    assert len({tuple(i.split("/")[:2]) for i in smoke}) == 5
    assert len({tuple(i.split("/")[:2]) for i in default}) == 54


def test_quick_is_a_small_part_that_shows_a_fault_and_its_cure(listed):
    quick, default = (set(listed("--profile", p)) for p in ("quick", "default"))
    assert quick < default
    assert len(quick) < len(default) / 15
    assert len({(i.split("/")[0], *i.split("/")[2:4]) for i in quick}) == 5 * 4
    assert "bitsandbytes/nf4/fsdp2/before/shardable/w2/checkpoint" in quick


def test_cells_that_cannot_apply_are_not_planned(listed):
    full = "\n".join(listed("--profile", "full"))
    assert "/after/warm/" in full
    for absent in ("/before/warm/", "fsdp2/before/flat_params", "modelopt/int8/op", "hsdp/w2"):
        assert absent not in full


@pytest.mark.parametrize(
    "cell", [f"{NF4}/moe/w2/reshard", f"{NF4}/base/w7/memory", "native/fp8/op/to"]
)
def test_a_whole_id_runs_under_any_profile(listed, cell):
    assert listed(cell, "--profile", "smoke") == [cell]


def test_a_prefix_ends_at_a_whole_name_if_it_can(listed):
    assert {i.split("/")[1] for i in listed("modelopt/int8")} == {"int8"}
    assert {i.split("/")[1] for i in listed("torchao/int8_w", "torchao/int8_d")} == {
        "int8_weight_only",
        "int8_dynamic",
    }


def test_axis_flags_repeat_and_replace_the_profiles_choice(listed):
    flags = "--scenario uneven --scenario tied --check forward --fsdp fsdp2 --order before"
    assert listed("--backend", "torchao", "--recipe", "nf4", *flags.split()) == [
        f"{NF4}/uneven/w3/forward",
        f"{NF4}/tied/w2/forward",
    ]
    assert all("/op/" in i for i in listed("--check", "op"))


@pytest.mark.parametrize(
    "arguments",
    [
        f"{NF4} --scenario tied+mixed_bf16+recompute --check forward",
        f"{NF4} --scenario recompute+base+tied+tied+mixed_bf16 --check forward",
        f"{NF4}/tied+recompute+mixed_bf16/w2/forward",
        "torchao/nf4/*2/before/recompute+tied+mixed_bf16/*/forward",
    ],
)
def test_scenarios_combine_in_any_order(listed, arguments):
    assert listed(*arguments.split()) == [f"{NF4}/mixed_bf16+recompute+tied/w2/forward"]


def test_shardable_is_planned_for_frozen_quantized_weights_only(listed):
    cases = {i.rpartition("/")[0] for i in listed() if "/shardable/" in i}
    assert {case.split("/")[3] for case in cases} == {"before"}
    assert len(cases) == 2 * (18 + 3 + 2)  # with those that need a GPU, and native's


def test_a_combination_has_the_needs_of_all_its_parts(listed):
    assert listed("torchao/nf4", "--scenario", "warm+hsdp+flat_params", "--check", "forward") == [
        "torchao/nf4/fsdp1/after/flat_params+hsdp+warm/w4/forward"
    ]


def test_an_adapter_runs_alone_unless_a_backend_is_named(listed):
    assert {i.split("/")[0] for i in listed(*TOY)} == {"toy"}
    both = listed(*TOY, "--backend", "toy", "--backend", "native")
    assert {i.split("/")[0] for i in both} == {"toy", "native"}


def test_a_split_deals_whole_cases_evenly(listed):
    parts = [listed("--split", f"{k}/3") for k in (1, 2, 3)]
    assert sorted(i for part in parts for i in part) == sorted(listed())
    cases = [{i.rpartition("/")[0] for i in part} for part in parts]
    assert sum(map(len, cases)) == len(set.union(*cases))
    assert max(map(len, cases)) - min(map(len, cases)) <= 1


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--backend torchoa", "torchao"),
        ("--recipe nf5", "nf4"),
        ("--scenario mixed", "mixed_bf16"),
        ("--scenario tied+recomptue", "recompute"),
        ("--scenario tied+moe", "moe and tied cannot combine: both set the model"),
        (f"{NF4}/mixed_fp16+mixed_bf16", "both set param_dtype"),
        ("--scenario hsdp+tensor_parallel", "both set the mesh"),
        ("--check foward", "forward"),
        ("torchao/fn4", "torchao/nf4"),
        ("--scenario warm --order before", "no cell applies"),
        ("--world-size 0", "from 1 to 1024"),
        ("--split 3/2", "K/N"),
        ("--timeout nan", "seconds"),
        ("--layers 2", "--model"),
        ("--adapter nowhere.py:Mine", "no file"),
        (f"--adapter {TOY[1]}y", "Toy"),
        (f"--adapter {TOY[1].replace(':Toy', ':Wrapped')}", "not a subclass"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(cli, tmp_path, arguments, says):
    assert says in cli("run", *arguments.split(), "--out", tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "torchao/nf4"]])
def test_torch_is_not_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "qfsdp_matrix", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "argparse" in done.stderr
    assert " torch" not in done.stderr


@pytest.mark.slow
def test_doctor_imports_each_backend_and_runs_the_control():
    printed = program("doctor").stdout
    assert "a step on 2 ranks: pass" in printed
    assert "can run int8 nf4" in printed
    assert "cannot run int4_weight_only: mslk is not installed" in printed


def test_checks_that_full_leaves_out_of_a_case_run_when_it_is_named(cli):
    case = "modelopt/fp8/fsdp2/before/tied/w2"
    full = cli("list", "--profile", "full").split()
    assert (f"{case}/reshard" in full, f"{case}/resume" in full) == (True, False)
    assert f"{case}/resume" in cli("list", case)
    assert f"{case}/resume" in cli("list", "--profile", "full", "--scenario", "tied")


def test_a_pull_request_shows_every_change_that_the_sweep_has_recorded(listed):
    chosen = set(listed("--profile", "pr"))
    assert {i for i in chosen if "/base/" in i} < set(listed())
    oldest_first = "sweep/oldest", "sweep/older", "full", "sweep/torch-2.15", "sweep/torch-2.16"
    runs = [{c.id: c.status for c in recorded(f"{name}.json").cells} for name in oldest_first]
    for old, new in pairwise(runs):
        changed = {i for i in old.keys() & new.keys() if old[i] != new[i]}
        setups = [{tuple(i.split("/")[:4]) for i in own} for own in (changed, changed & chosen)]
        assert changed and setups[0] == setups[1]
