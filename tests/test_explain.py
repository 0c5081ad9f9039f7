"""`explain`, on tracebacks as people paste them from other versions and shapes."""

import csv
import textwrap
from importlib import metadata
from pathlib import Path

import pytest

from product import made_up, program, recorded, whole_case
from qfsdp_matrix.analysis import tracebacks
from qfsdp_matrix.analysis.findings import findings, titles
from qfsdp_matrix.analysis.matching import matching
from qfsdp_matrix.analysis.notes import note_for

PASTES = Path(__file__).with_name("data") / "tracebacks"
EXPECTED = list(csv.DictReader((PASTES / "expected.csv").read_text().splitlines()))

SPLIT = (
    "\x1b[31m[rank3]: Traceback (most recent call last):\x1b[0m\r\n"
    '[rank3]:   File "/opt/env/lib/python3.10/site-packages/torchao/utils.py", line 455, in f\r\n'
    "[rank3]: NotImplementedError: LinearActivationQuantizedTensor dispatch: attempting to run"
    " unimplemented operator/function: func=<OpOverload(op='aten.split', overload='Tensor')>\r\n"
)


@pytest.fixture
def explain(cli, tmp_path):
    def call(text, code=0, encoding="utf-8"):
        (tmp_path / "log").write_text(text, encoding=encoding, newline="")
        return cli("explain", "--error", tmp_path / "log", code=code)

    return call


def first_finding(printed):
    return printed.split("\n\n")[1]


@pytest.mark.parametrize(
    ("paste", "finds"),
    [
        (
            SPLIT,
            (
                "torchao/int8_",
                "/fsdp2/before/",
                "pytorch/ao/issues/2127",
                "/fsdp2/before/shardable/",
            ),
        ),
        (
            "LinearActivationQuantizedTensor dispatch: ... aten.split",
            ("torchao/int8_", "aten.split"),
        ),
        (
            "ValueError: Must flatten tensors with uniform dtype"
            " but got torch.float16 and torch.int8",
            ("bitsandbytes/int8/fsdp1/before", "issues/1709", "/fsdp1/before/shardable/"),
        ),
        (
            '[rank0]:   File "/env/torchao/float8/float8_utils.py", line 1, in tensor_to_amax\n'
            "[rank0]: RuntimeError: max(): Expected reduction dim to be specified for\n"
            "[rank0]: input.numel() == 0. Specify the reduction dim with the 'dim' argument.",
            ("float8_training", "/moe/", "it fails too"),
        ),
        (
            "ValueError: Input shape has changed from torch.Size([1048576]) to"
            " torch.Size([512, 2048])."
            " Block-quantization requires a fixed input shape.",
            ("modelopt/int4_blockwise/fsdp1/after",),
        ),
    ],
)
def test_a_paste_finds_its_finding(explain, paste, finds):
    printed = first_finding(explain(paste))
    for part in (*finds, "affected:", "rerun:"):
        assert part in printed


@pytest.mark.parametrize(
    "paste",
    [
        "KeyError: 'input_ids'",
        "IndexError: tuple index out of range",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x8 and 16x2)",
        "Loaded bitsandbytes and torchao for FSDP\nValueError: not enough values to unpack",
        'Error(s) in loading state_dict for Net:\n\tUnexpected key(s) in state_dict: "fc.weight"',
    ],
)
def test_it_says_when_it_has_no_match(explain, paste):
    assert "No match" in explain(paste, code=1)


@pytest.mark.parametrize("row", EXPECTED, ids=lambda row: row["file"])
def test_a_traceback_gives_its_answer(cli, row):
    printed = cli("explain", "--error", PASTES / row["file"], code=int(row["exit"]))
    assert row["names_a_cell_with"] in printed


def found_in(paste):
    matches = matching(paste, [recorded("full.json")])
    return {match.finding.signature for match in matches if match.sure}


def on_two_ranks(text):
    return "".join(f"[rank{n}]: {line}\n" for line in text.splitlines() for n in (0, 1))


def wrapped(text):
    return "\n".join(
        line[i : i + 61] for line in text.splitlines() for i in range(0, len(line), 61)
    )


MANGLINGS = {
    "two ranks at once": on_two_ranks,
    "wrapped": wrapped,
    "ranked and wrapped": lambda text: wrapped(textwrap.indent(text, "[rank7]: ")),
    "quoted": lambda text: textwrap.indent(text, "> "),
    "from Slurm": lambda text: textwrap.indent(text, "3: [rank3]: "),
    "with times": lambda text: textwrap.indent(text, "2026-01-02T03:04:05.678Z "),
    "in a long log": lambda text: "modelopt and quanto loaded\n" * 9000 + f"{text}\nExiting",
    "on Windows": lambda text: text.replace("/", "\\"),
}


@pytest.mark.parametrize("mangle", MANGLINGS.values(), ids=MANGLINGS)
@pytest.mark.parametrize("name", ["raised_while_handling_another", "scales_are_unexpected_keys"])
def test_a_paste_as_it_comes_gives_the_same_answer(name, mangle):
    clean = (PASTES / f"{name}.txt").read_text()
    assert found_in(mangle(clean)) == found_in(clean) != set()


def test_an_exception_that_was_handled_is_not_the_answer():
    known, other = ((PASTES / f"{n}.txt").read_text() for n in ("mx_weights", "unrelated_unpack"))
    other = textwrap.indent(other, "[rank1]: ")
    handled = "\nDuring handling of the above exception, another exception occurred:\n\n"
    caused = "\nThe above exception was the direct cause of the following exception:\n\n"
    assert found_in(known + handled + other) == set()
    assert found_in(known + caused + other) == found_in(known)


def test_another_tensor_type_dtype_or_release_has_the_same_fault():
    split, floats = ((PASTES / f"{n}.txt").read_text() for n in ("mx_weights", "two_float_dtypes"))
    assert found_in(split.replace("MXTensor", "Int3Tensor")) >= found_in(split)
    assert found_in(floats.replace("torch.bfloat16 and", "torch.float16 and")) == found_in(floats)
    older = floats.replace("Must flatten tensors with", "`FlatParameter` requires")
    assert found_in(older.replace("_flat_param.py", "flat_param.py")) >= found_in(floats)


def test_a_recorded_message_in_a_users_own_frame_is_no_match():
    run = recorded("full.json")
    user = 'Traceback (most recent call last):\n  File "train.py", line 3, in step\n    f()\n'
    errors = [f.example for f in findings(run) if f.example.status == "error"]
    generic = [c for c in errors if c.message.startswith(("IndexError", "TypeError", "KeyError"))]
    assert generic
    assert [cell.message for cell in generic if found_in(user + cell.message)] == []


def test_findings_have_distinct_titles():
    named = titles(findings(recorded("full.json")))
    assert len(set(named.values())) == len(named)


def test_a_finding_has_one_cause():
    found = findings(recorded("full.json"))
    assert [
        f.signature for f in found if len({getattr(note_for(c), "cause", "") for c in f.cells}) > 1
    ] == []
    assert len({finding.signature for finding in found}) == len(found)


def test_standard_input_works_outside_the_checkout(tmp_path):
    printed = program("explain", "--error", "-", input=SPLIT, cwd=tmp_path).stdout
    assert "the recorded run" in printed
    assert "torch 2.13.0" in printed.splitlines()[0]


def test_unreadable_input_is_named(explain):
    assert "UTF-16" in explain(SPLIT, code=2, encoding="utf-16")
    assert "empty" in explain("\n", code=2)
    assert "empty" in explain("\0\0\n", code=2)
    assert "over 8 MiB" in explain("x" * 9 * 2**20, code=2)


def test_nul_bytes_and_millions_of_blank_lines_change_nothing(explain):
    padding = "\n" * 3_000_000
    assert explain(f"\0\0\0\n{padding}{SPLIT}\0{padding}") == explain(SPLIT)
    assert tracebacks._by_rank(f"{padding}a{padding}") == {"": ["", "a", ""]}


def test_a_prefix_gives_its_findings_and_the_versions_that_differ(cli):
    printed = cli("explain", "bitsandbytes/nf4/fsdp2/before/base/w2/state_dict")
    assert "1 wrong" in printed
    assert "bitsandbytes 0.49.0" in printed.partition("other fault:")[2]
    assert "bitsandbytes/nf4" in cli("explain", "bitsandbytes/fn4", code=2)


def test_a_pass_that_another_stack_or_processor_fails_is_not_left_at_that(cli, tmp_path):
    cell = "mine/int8/fsdp2/before/base/w2/inference"
    here = made_up(tmp_path / "a", {cell: "pass"})
    there = made_up(tmp_path / "b", {cell: "wrong"}, cpu_features=["avx512_bf16"])
    printed = cli("explain", cell, "--results", here, "--results", there)
    assert f"with AVX512-BF16: torch 2.13.0\n    wrong: {cell}" in printed


def test_the_nearest_set_up_really_serves(cli, tmp_path):
    cells = whole_case("mine/int8/fsdp1/before/base/w2", memory="error")
    cells |= whole_case("mine/int8/fsdp1/after/base/w2", checkpoint="wrong")
    cells |= whole_case("mine/fake_int8/fsdp1/before/base/w2", share=1)
    cells |= whole_case("control/float_lora/fsdp1/before/base/w2")
    cells |= whole_case(good := "other/int4/fsdp2/before/base/w2")
    printed = cli("explain", "mine/int8/fsdp1/before", "--results", made_up(tmp_path / "r", cells))
    assert printed.partition("passed:")[2].split()[:2] == [f"{good}/memory", "rerun:"]
    assert "All of this works for other int4, under FSDP2, plain torch." in " ".join(
        printed.split()
    )


def test_a_pass_on_another_processor_says_nothing_of_a_processors_fault(cli, tmp_path):
    cell = "bitsandbytes/nf4/fsdp2/before/base/w2/inference"
    here = made_up(tmp_path / "a", {cell: "wrong"}, cpu_features=["avx512_bf16"])
    blind = made_up(tmp_path / "b", {cell: "pass"})
    alike = made_up(tmp_path / "c", {cell: "pass"}, cpu_features=["avx512_bf16"])
    assert "passes on" not in cli("explain", cell, "--results", here, "--results", blind)
    assert "passes on" in cli("explain", cell, "--results", here, "--results", alike)


def test_a_note_on_ops_covers_only_the_tensors_that_it_names():
    cells = {cell.id: cell for cell in recorded("full.json").cells}
    assert "NF4Tensor" in note_for(cells["torchao/nf4/op/cat_dim0"]).cause
    assert "training wrappers" in note_for(cells["torchao/bitnet_training/op/cat_dim0"]).cause


def test_it_says_when_the_installed_versions_are_others(cli, tmp_path):
    cells, said = {"mine/int8/op/to": "pass"}, "installed versions differ"
    old = made_up(tmp_path / "old", cells, packages={"torch": "1.0"})
    assert "(recorded: 1.0)" in cli("explain", "mine", "--results", old)
    same = made_up(tmp_path / "same", cells, packages={"torch": metadata.version("torch")})
    assert said not in cli("explain", "mine", "--results", same)
