"""Results keep opening; records, journals and merges lose nothing."""

import re
import shutil
from pathlib import Path

import pytest

from product import ROOT, TOY, cells_in, made_up, recorded, toy
from qfsdp_matrix.analysis import stacks
from qfsdp_matrix.gate import waivers
from qfsdp_matrix.planning import digests
from qfsdp_matrix.results import files
from qfsdp_matrix.results.folder import Output

DATA = Path(__file__).with_name("data")
A, B = "torchao/nf4/op/split", "torchao/nf4/op/to"


@pytest.mark.parametrize("name", ["results_format_1.json", "record_format_1.json"])
def test_format_1_opens_whole(name):
    results = files.load(DATA / name)
    cells = {cell.id: cell for cell in results.cells}
    assert results.complete
    assert results.environment.packages["torchao"] == "0.18.0"
    assert cells["torchao/nf4/fsdp2/before/base/w2/memory"].metrics["bytes_gathered"] > 0
    error = cells["torchao/int8_dynamic/fsdp2/before/base/w2/forward"]
    assert (error.status, error.stage, error.rank) == ("error", "shard", 0)
    assert "aten.split" in error.message
    assert "fully_shard" in error.traceback


def test_what_an_old_file_did_not_record_is_filled_in_as_it_is_read(tmp_path):
    memory = {"status": "pass", "metrics": {"bytes_per_rank": 1, "float_bytes_per_rank": 4}}
    wrong = {"status": "wrong", "cause": "the output differs (fsdp2, quantized before)"}
    case = "torchao/nf4/fsdp2/before/base/w2"
    cells = {f"{case}/memory": memory, f"{case}/forward": wrong}
    packages = {"torch": "2", "torchao": "1", "hqq": "1"}
    results = files.load(made_up(tmp_path / "old.json", cells, packages=packages))
    claims = results.run.recipes["torchao/nf4"]
    assert (claims.trainable, claims.saves_memory) == (False, True)
    assert results.cells[1].cause == "the output differs"
    assert list(stacks.versions(results)) == ["torch", "torchao"]


def test_every_recorded_file_opens():
    runs = [recorded(file) for file in (ROOT / "reports").rglob("*.json")]
    assert runs and all(run.complete for run in runs)
    assert not [cell.id for run in runs for cell in run.cells if cell.status == "harness_error"]
    assert waivers.load(ROOT / "reports/waivers.toml")


def test_a_record_is_the_same_when_it_is_recorded_again(cli, tmp_path):
    cli("report", ROOT / "reports/baseline.json", "--format", "record", "--out", tmp_path)
    both = tmp_path / "record.json", ROOT / "reports/baseline.json"
    assert files.load(both[0]) == files.load(both[1])
    # `run` gains the defaults of any fields that are newer than the file.
    again, first = (re.sub(r'\n"run": .*', "", file.read_text()) for file in both)
    assert again == first


def test_a_record_keeps_code_whole(tmp_path):
    results = files.load(made_up(tmp_path / "a.json", {A: "wrong"}))
    results.scripts = {A: "a\n\nb\na\n\nb\r\n", B: ""}
    results.snippets = {"case": "b\nc"}
    files.save_record(results, tmp_path / "record.json")
    again = files.load(tmp_path / "record.json")
    assert (again.scripts, again.snippets) == (results.scripts, results.snippets)


def test_a_journal_cut_off_by_a_kill_keeps_its_whole_lines(tmp_path):
    made_up(tmp_path / "results.json", {A: "pass"}, complete=False)
    (tmp_path / "cells.jsonl").write_text(f'{{"id": "{B}", "status": "wrong"}}\n{{"id": "torch')
    assert list(cells_in(tmp_path)) == [A, B]


def test_two_runs_cannot_share_a_folder(cli, tmp_path):
    part = made_up(tmp_path / "part.json", {A: "pass"})
    with Output(tmp_path / "out"):
        assert "another run" in cli("merge", part, "--out", tmp_path / "out", code=2)


def test_a_split_run_merges_and_is_unfinished_without_a_part(cli, tmp_path):
    cells = toy("needs_a_package"), toy("needs_a_package", setup="fsdp1/after/base")
    for part in (1, 2):
        cli("run", *cells, *TOY, "--split", f"{part}/2", "--out", tmp_path / str(part))
    assert "2/2 missing" in cli("merge", tmp_path / "1", "--out", tmp_path / "all")
    assert not files.load(tmp_path / "all").complete
    cli("merge", tmp_path / "all", tmp_path / "2", "--out", tmp_path / "all")
    assert files.load(tmp_path / "all").complete
    assert set(cells_in(tmp_path / "all")) == set(cells)


@pytest.mark.parametrize(
    ("cells", "facts", "says"),
    [
        ({A: "wrong"}, {}, "conflict"),
        ({B: "pass"}, {"packages": {"torch": "2.11"}}, "2.13.0 -> 2.11"),
    ],
)
def test_merge_refuses(cli, tmp_path, cells, facts, says):
    parts = made_up(tmp_path / "a.json", {A: "pass"}), made_up(tmp_path / "b.json", cells, **facts)
    assert says in cli("merge", *parts, "--out", tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()


def test_whole_runs_may_lack_each_other_s_packages_but_not_differ_in_one(cli, tmp_path):
    def part(name, cell, **packages):
        return made_up(tmp_path / name, {cell: "pass"}, packages={"torch": "2.13.0"} | packages)

    parts = part("a", A, hqq="1"), part("b", B, gptqmodel="7")
    cli("merge", *parts, "--out", tmp_path / "out")
    packages = files.load(tmp_path / "out").environment.packages
    assert packages == {"torch": "2.13.0", "hqq": "1", "gptqmodel": "7"}
    other = part("c", B, gptqmodel="8")
    assert "7 -> 8" in cli("merge", *parts, other, "--out", tmp_path / "refused", code=2)


@pytest.mark.parametrize(
    ("one", "other", "says"),
    [
        ({"metrics": {"bytes_per_rank": 100}}, {"metrics": {"bytes_per_rank": 200}}, "bytes_per"),
        ({"metrics": {"quantization_error": 0.1}}, {}, "quantization_error"),
        ({"status": "error", "message": "a"}, {"status": "error", "message": "b"}, "cause"),
        ({"status": "error", "stage": "shard"}, {"status": "error", "stage": "import"}, "stage"),
    ],
)
def test_merge_refuses_a_cell_that_the_gate_would_read_otherwise(cli, tmp_path, one, other, says):
    a = made_up(tmp_path / "a.json", {A: {"status": "pass"} | one})
    b = made_up(tmp_path / "b.json", {A: {"status": "pass"} | other})
    for parts in ((a, b), (b, a)):
        assert f"the {says}" in cli("merge", *parts, "--out", tmp_path / "out", code=2)


def test_merge_takes_a_cell_that_differs_only_in_noise(cli, tmp_path):
    cells = [{"status": "pass", "seconds": n, "metrics": {"error": n * 1e-8}} for n in (1, 2)]
    parts = [made_up(tmp_path / f"{n}.json", {A: cell}) for n, cell in enumerate(cells)]
    assert "1 cell merged" in cli("merge", *parts, "--out", tmp_path / "out")


@pytest.mark.parametrize("command", ["run", "merge"])
def test_only_our_own_files_are_removed_from_the_folder(cli, tmp_path, command):
    out = tmp_path / "out"
    names = ".scratch/notes", ".qfsdp-scratch-mine/notes", "results.json.tmp"
    for file in (out / name for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    with Output(out) as killed:
        shutil.copytree(killed.scratch, left_behind := Path(f"{killed.scratch}2"))
    if command == "run":
        cli("run", toy("needs_a_package"), *TOY, "--out", out)
    else:
        cli("merge", made_up(tmp_path / "part.json", {A: "pass"}), "--out", out)
    assert [(out / name).read_text() for name in names] == ["mine"] * 3
    assert not left_behind.exists()
    assert len(list(out.iterdir())) == len(names) + 2


def test_waivers_of_format_1_open():
    [waiver] = waivers.load(DATA / "waivers_format_1.toml")
    assert (waiver.statuses, waiver.when.cpu_has) == (["wrong"], ["avx512_bf16"])


@pytest.mark.parametrize("edited", ["adapter.py", "near.py", "far.py", "mine/kernels.py"])
def test_resume_can_notice_an_edit_to_what_an_adapter_imports(tmp_path, edited):
    (tmp_path / "mine").mkdir()
    texts = {
        "adapter.py": "import json, torch, near\ndef quantize():\n    from mine import layer\n",
        "near.py": "import far\n",
        "far.py": "import near\n",
        "mine/layer.py": "from . import kernels\n",
        "mine/kernels.py": "",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    before = digests.of([tmp_path / "adapter.py"])
    assert before.keys() == texts.keys()
    (tmp_path / edited).write_text(texts[edited] + "STEP = 2\n")
    after = digests.of([tmp_path / "adapter.py"])
    assert [name for name in before if before[name] != after[name]] == [edited]


def test_a_package_that_pip_put_on_the_path_is_not_read_for_edits(tmp_path):
    """Reading all of torch would take many minutes."""
    texts = {
        "adapter.py": "import large, large_helper\n",
        "large_helper.py": "",
        "large/__init__.py": "",
        "large-1.0.dist-info/RECORD": "large/__init__.py,,\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert digests.of([tmp_path / "adapter.py"]).keys() == {"adapter.py", "large_helper.py"}
