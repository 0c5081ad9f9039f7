"""The gate and its waivers."""

import json
from fnmatch import fnmatchcase

import pytest

from product import ROOT, made_up, recorded
from qfsdp_matrix.gate.policy import as_test
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results.cells import MISFIT, OUT_OF_MEMORY, Cell, Environment, Results

A, B = "torchao/nf4/op/split", "bitsandbytes/nf4/op/split"
SHARDED = "torchao/nf4/fsdp1/before/base/w2/forward"
WAIVER = '[[waiver]]\nid = "torchao/*"\nstatuses = ["error"]\nreason = "fix on its way"\n'


@pytest.fixture
def gate(cli, tmp_path):
    def call(old, new, *flags, code, waivers=None, **facts):
        baseline = made_up(tmp_path / "old.json", old)
        results = made_up(tmp_path / "new.json", new, **facts)
        if waivers is not None:
            file = tmp_path / "waivers.toml"
            file.write_bytes(waivers.encode() if isinstance(waivers, str) else waivers)
            flags = *flags, "--waivers", file
        return cli("gate", baseline, results, *flags, code=code)

    return call


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        *(
            ("pass", new, 1)
            for new in ("wrong", "error", "crash", "hang", "unsupported", "untested")
        ),
        *((old, "wrong", 1) for old in ("error", "crash", "hang", "unsupported", "untested")),
        *((old, "untested", 1) for old in ("wrong", "error", "crash", "hang")),
        ("untested", "error", 0),
        ("harness_error", "harness_error", 1),
        ("pass", "pass", 0),
        ("wrong", "wrong", 0),
        ("wrong", "error", 0),
        ("error", "pass", 0),
    ],
)
def test_transitions(gate, old, new, code):
    assert ("FAILED" if code else "passed") in gate({A: old}, {A: new}, code=code)


@pytest.mark.parametrize("status", ["pass", "error"])
def test_running_less_fails_unless_it_is_asked_for(gate, status):
    old, new = {A: "pass", B: status}, {A: "pass"}
    assert "missing" in gate(old, new, code=1)
    assert "narrowed" in gate(old, new, "--backend", "torchao", code=0)
    assert "torchao" in gate(old, new, "--only", "torchoa", code=2)


def passing(**metrics):
    return {"status": "pass", "metrics": metrics}


@pytest.mark.parametrize(
    ("stage", "message", "code"),
    [
        ("forward", "gloo cannot carry torch.float8_e4m3fn", 0),
        ("shard", "the float control fails the same way", 0),
        ("quantize", "gloo cannot carry torch.float8_e4m3fn", 1),
        ("forward", OUT_OF_MEMORY, 1),
        (None, "torchao is not installed", 1),
    ],
)
def test_a_failure_may_become_untested_only_by_running_as_far(gate, stage, message, code):
    new = {"status": "untested", "stage": stage, "message": message}
    gate({SHARDED: {"status": "error", "stage": "shard"}}, {SHARDED: new}, code=code)
    gate({SHARDED: "pass"}, {SHARDED: new}, code=1)


@pytest.mark.parametrize("other", ["pass", "error", None])
def test_an_adapter_that_does_not_fit_cannot_be_judged(gate, other):
    misfit = {"status": "untested", "message": f"{MISFIT}: ImportError", "frame": "mine.py:nf4"}
    sides = {A: other or misfit, B: "pass"}, {A: misfit, B: "pass"}
    for pair in (sides, sides[::-1]):
        printed = gate(*pair, code=2)
        assert ("in: mine.py:nf4" in printed, "Regressions" in printed) == (True, False)
    gate(*sides, waivers=WAIVER.replace('"error"', '"untested"'), code=0)


def test_a_red_op_cell_does_not_hide_a_call_that_breaks(gate):
    def failing(*calls):
        return {A: {"status": "error", "metrics": {"failing_calls": calls, "needed_by": "saving"}}}

    printed = gate(failing("a"), failing("a", "b"), code=1)
    assert "no longer works: b\n    needed by: saving; see docs/tensor-subclass.md" in printed
    gate(failing("a", "b"), failing("b"), code=0)
    gate({A: "error"}, failing("a"), code=0)


def test_only_cells_that_the_profile_dropped_may_be_missing(cli, tmp_path):
    def side(name, cells, **run):
        return made_up(tmp_path / name, dict.fromkeys(cells, "pass"), run={"profile": "pr"} | run)

    new = side("new.json", [A], dropped=["torchao/nf4/fsdp1/*"])
    assert f"pass -> dropped: {SHARDED}" in cli("gate", side("old.json", [A, SHARDED]), new)
    cli("gate", side("old.json", [A, SHARDED, B]), new, code=1)
    cli("gate", side("old.json", [A, SHARDED], profile="default"), new, code=1)
    cli("gate", side("old.json", [A, SHARDED], dropped=["torchao/nf4/fsdp1/*"]), new, code=1)
    assert "none was" in cli("gate", side("old.json", [A, SHARDED]), new, "--only", SHARDED, code=2)


def test_pr_declares_what_it_dropped_and_nothing_else():
    matrix = Matrix(Selection(profile="pr"))
    kept, dropped = set(cell_ids(matrix.plan)), matrix.dropped()
    baseline = recorded("baseline.json")
    for cell in baseline.cells:
        if cell.scenario == "base" and cell.check in ("forward", "backward", "state_dict"):
            is_dropped = any(fnmatchcase(cell.id, pattern) for pattern in dropped)
            assert is_dropped != (cell.id in kept), cell.id


def test_a_stricter_check_is_not_the_backends_regression(gate):
    newer = {"checks": {"split": 2}}
    old, new = {A: "pass"}, {A: {"status": "error", "stage": "split"}}
    assert "another version of their check" in gate(old, new, run=newer, code=0)
    gate(old, new, code=1)
    gate(old, {A: {"status": "error", "stage": "reference"}}, run=newer, code=1)


def test_the_comment_says_what_was_compared_and_folds_the_rest(gate):
    other = "torchao/nf4/op/to"
    old = {A: "pass", B: "untested", other: {"status": "error", "message": "KeyError: x"}}
    new = old | {A: {"status": "error", "frame": "torchao/utils.py:split"}, other: "error"}
    printed = gate(old, new, "--format=markdown", "--commits", "abc123", "def456", code=1)
    shown, *folded = printed.split("<details>")
    for part in ("`abc123`, head `def456`", "1 red already, and 1 untested", "utils.py:split`"):
        assert part in shown
    assert other not in shown
    assert (other in folded[0], A in folded[1]) == (True, True)


def test_a_comment_of_very_many_cells_fits_github(gate):
    ids = [f"torchao/r{n}/op/split" for n in range(3000)]
    sides = (dict.fromkeys(ids, status) for status in ("pass", "error"))
    assert 60_000 < len(gate(*sides, "--format=markdown", code=1)) < 65_536


def test_strict_fails_on_a_new_cell_that_is_wrong(gate):
    assert "New cells (1)" in gate({A: "pass"}, {A: "pass", B: "wrong"}, code=0)
    assert B in gate({A: "pass"}, {A: "pass", B: "wrong"}, "--strict", code=1)


@pytest.mark.parametrize(
    ("figure", "was", "noisy", "worse"),
    [
        ("quantization_error", 0.009, 0.0091, 1.4),
        ("bytes_per_rank", 100_000, 100_400, 300_000),
        ("bytes_gathered", 100_000, 100_400, 340_000),
        ("quantized_fraction", 0.998, 1.0, 0.8),
    ],
)
def test_a_pass_with_a_worse_figure_fails(gate, figure, was, noisy, worse):
    old, same, new = ({A: passing(**{figure: value})} for value in (was, noisy, worse))
    assert figure not in gate(old, same, code=0) + gate(new, old, code=0)
    assert f"{figure} {was} -> {worse}" in gate(old, new, code=1)
    for other in ({"seed": 1}, {"suite": 2}):
        assert f"{figure} {was} -> {worse}" in gate(old, new, run=other, code=0)
    gate(old, new, waivers=WAIVER.replace('"error"', '"pass"'), code=1)
    named = WAIVER.replace('statuses = ["error"]', f'figures = "{figure}"')
    assert "Waived (1)" in gate(old, new, waivers=named, code=0)


@pytest.mark.parametrize("figure", ["quantization_error", "bytes_per_rank", "quantized_fraction"])
@pytest.mark.parametrize("written", ["NaN", "Infinity", "-Infinity", "null", '"1"'])
def test_a_figure_that_is_no_number_fails(cli, tmp_path, figure, written):
    sound = made_up(tmp_path / "sound.json", {A: passing(**{figure: 0.5})})
    (odd := tmp_path / "odd.json").write_text(sound.read_text().replace("0.5", written))
    for pair in ((sound, odd), (odd, sound), (odd, odd)):
        assert figure in cli("gate", *pair, code=1)


def test_a_figure_that_is_gone_fails_and_a_new_one_does_not(gate):
    measured = {A: passing(bytes_per_rank=100)}
    assert "bytes_per_rank 100 -> no number" in gate(measured, {A: "pass"}, code=1)
    gate({A: "pass"}, measured, code=0)


def test_a_backend_that_never_ran_cannot_be_judged(gate):
    broken = {A: {"status": "error", "stage": "import", "message": "No module named x"}, B: "pass"}
    assert "torchao never ran" in gate(broken, broken, code=2)
    gate(broken, broken, "--backend", "bitsandbytes", code=0)
    absent = {A: "untested", B: "pass"}
    gate(absent, absent, code=0)
    assert "torchao never ran" in gate(absent, absent, "--backend", "torchao", code=2)
    assert "torchao never ran" in gate({A: "untested"}, {A: "untested"}, code=2)


def test_narrowing_does_not_hide_a_harness_error(gate):
    assert B in gate({A: "pass"}, {A: "pass", B: "harness_error"}, "--only", "torchao", code=1)


def test_an_empty_or_unfinished_run_fails(gate):
    assert "empty" in gate({A: "error"}, {}, code=1)
    assert "unfinished" in gate({A: "pass"}, {A: "pass"}, complete=False, code=1)
    assert "baseline is empty" in gate({}, {A: "pass"}, code=2)


def test_news_is_reported_and_strict_fails_on_new_passes(gate):
    other = "torchao/nf4/op/to"
    old = {A: "error", other: {"status": "error", "message": "KeyError: x"}}
    new = {A: "pass", B: "error", other: {"status": "error", "message": "TypeError: y"}}
    printed = gate(old, new, code=0, packages={"torch": "2.16.0"})
    for part in ("New passes (1)", "New cells (1)", "cause changed (1)", "torch: 2.13.0 -> 2.16.0"):
        assert part in printed
    assert f"qfsdp-matrix run {A}" in gate(old, new, "--strict", code=1)


@pytest.mark.parametrize("facts", [{"device": "cuda"}, {"model": "hf:other"}])
def test_other_devices_and_models_are_refused(gate, facts):
    assert "cannot compare" in gate({A: "pass"}, {A: "pass"}, code=2, **facts)


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer"),
        (lambda text: text.replace('"pass"', '"fine"'), "cells.0.status"),
        (lambda text: text.replace(B, A), "appears twice"),
    ],
)
def test_a_damaged_file_is_refused(cli, tmp_path, spoil, says):
    good = made_up(tmp_path / "good.json", {A: "pass", B: "pass"})
    (tmp_path / "bad.json").write_text(spoil(good.read_text()))
    assert says in cli("gate", good, tmp_path / "bad.json", code=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_least_results_file_opens_however_it_was_saved(cli, tmp_path, encoding):
    least = {
        "format": 1,
        "complete": True,
        "environment": {"device": "cpu", "packages": {}},
        "cells": [{"id": A, "status": "pass"}],
    }
    (tmp_path / "results.json").write_text(json.dumps(least), encoding=encoding)
    assert "1 cell compared" in cli("gate", tmp_path, tmp_path)


def test_a_waiver_excuses_only_its_cells_and_statuses(gate):
    assert "fix on its way" in gate({A: "pass"}, {A: "error"}, waivers=WAIVER, code=0)
    assert "matches no change" in gate({A: "pass"}, {A: "wrong"}, waivers=WAIVER, code=1)
    assert "matches no cell" in gate({B: "pass"}, {B: "error"}, waivers=WAIVER, code=1)


@pytest.mark.parametrize(
    ("when", "code"),
    [
        ('cpu_has = "AVX2"', 0),
        ('cpu_lacks = ["avx2"]', 1),
        ('device = "cuda"', 1),
        ('packages = { torch = ">=2.13" }', 0),
        ('packages = { torch = "2.12.*" }', 1),
    ],
)
def test_a_waiver_can_depend_on_the_environment(gate, when, code):
    waivers = f"{WAIVER}when = {{ {when} }}\n"
    printed = gate({A: "pass"}, {A: "error"}, waivers=waivers, cpu_features=["avx2"], code=code)
    assert ("another environment" in printed) == bool(code)


def test_a_waiver_saved_on_windows_works(gate):
    typed = WAIVER.replace('["error"]', '"Error"').replace("\n", "\r\n").encode("utf-8-sig")
    assert "Waived (1)" in gate({A: "pass"}, {A: "error"}, waivers=typed, code=0)


@pytest.mark.parametrize(
    ("waivers", "says"),
    [
        (WAIVER + WAIVER.replace("reason", "reson"), "line 8 (waiver 2): unknown key 'reson'"),
        (WAIVER.replace("[[waiver]]", "[[waivers]]"), "line 1: unknown key 'waivers'"),
        (WAIVER.replace("[[waiver]]", "[waiver]"), "double brackets"),
        (WAIVER + "when = { cpu = 'x' }", "line 5 (waiver 1): unknown key 'cpu'"),
        (WAIVER.replace('"error"', '"harness_error"'), "line 3"),
        (WAIVER.replace("fix on its way", " "), "reason"),
        (WAIVER.replace('"torchao/*"', "\u201ctorchao\u201d"), "straight quotes"),
        (WAIVER.replace('statuses = ["error"]', ""), "line 1 (waiver 1): give `statuses` or"),
        (WAIVER.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistyped_waiver_is_an_error_with_its_place(gate, waivers, says):
    assert says in gate({A: "pass"}, {A: "pass"}, waivers=waivers, code=2)


def test_markdown_is_short_and_keeps_messages_inert(gate):
    ids = [f"torchao/r{n}/op/split" for n in range(500)]
    messages = (f"`<img src=x> @all {'z' * n}\n# heading" for n in range(500))
    new = {i: {"status": "error", "message": m} for i, m in zip(ids, messages, strict=True)}
    printed = gate(dict.fromkeys(ids, "pass"), new, "--format", "markdown", code=1)
    assert len(printed.partition("<details>")[0]) < 10_000
    assert all(f"`{cell_id}`" in printed for cell_id in ids)
    assert "now: `` `<img src=x> @all" in printed
    assert "\n# heading" not in printed


def test_the_gate_on_recorded_releases_of_bitsandbytes(cli):
    old, new = ROOT / "reports/sweep/older.json", ROOT / "reports/baseline.json"
    fsdp1 = "--only", "bitsandbytes/nf4_bf16_storage/fsdp1/before/base/w2/state_dict"
    assert "absmax" in cli("gate", new, old, *fsdp1, code=1)
    assert "New passes (1)" in cli("gate", old, new, *fsdp1)
    assert "--strict fails" in cli("gate", old, new, *fsdp1, "--strict", code=1)


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("error", "pass", "pass"),
        ("error", "error", "xfail"),
        ("wrong", "error", "xfail"),
        ("error", "wrong", "fail"),
        ("pass", "untested", "fail"),
        ("harness_error", "harness_error", "fail"),
        ("untested", "untested", "skip"),
        (None, "unsupported", "skip"),
        (None, "error", "fail"),
        ("untested", "wrong", "fail"),
        ("error", "untested", "fail"),
        (passing(bytes_per_rank=100), passing(bytes_per_rank=300), "fail"),
    ],
)
def test_pytest_has_the_gates_policy(old, new, result):
    fields = ({"status": cell} if isinstance(cell, str) else cell for cell in (old, new))
    old, new = (given and Cell(id=A, **given) for given in fields)
    run = Results(complete=True, environment=Environment(device="cpu", packages={}), cells=[])
    assert as_test(old, new, run, run, [])[0] == result
