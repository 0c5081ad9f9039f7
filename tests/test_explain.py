"""`explain`, on tracebacks as people paste them from other versions and shapes."""

import pytest

from product import made_up, program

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
        (SPLIT, ("torchao/int8_", "/fsdp2/before/", "pytorch/ao/issues/2127", "native/int8/fsdp2")),
        (
            "LinearActivationQuantizedTensor dispatch: ... aten.split",
            ("torchao/int8_", "aten.split"),
        ),
        (
            "ValueError: Must flatten tensors with uniform dtype"
            " but got torch.float16 and torch.int8",
            ("bitsandbytes/int8/fsdp1/before", "issues/1709", "native/int8/fsdp1/before"),
        ),
        (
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
        # Two float dtypes: no quantization is involved.
        "Must flatten tensors with uniform dtype but got torch.bfloat16 and torch.float32",
    ],
)
def test_it_says_when_it_has_no_match(explain, paste):
    assert "No match" in explain(paste, code=1)


def test_standard_input_works_outside_the_checkout(tmp_path):
    printed = program("explain", "--error", "-", input=SPLIT, cwd=tmp_path).stdout
    assert "the recorded run" in printed
    assert "torch 2.13.0" in printed.splitlines()[0]


def test_unreadable_input_is_named(explain):
    assert "UTF-16" in explain(SPLIT, code=2, encoding="utf-16")
    assert "empty" in explain("\n", code=2)
    assert "over 8 MiB" in explain("x" * 9 * 2**20, code=2)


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
    assert f"CPU only with AVX512-BF16\n    wrong: {cell}" in printed


def test_the_nearest_set_up_has_a_right_forward(cli, tmp_path):
    cells = {
        "mine/int8/fsdp1/before/base/w2/memory": {"status": "error", "message": "KeyError: 1"},
        "mine/int8/fsdp1/after/base/w2/memory": "pass",
        "mine/int8/fsdp1/after/base/w2/forward": "wrong",
        "mine/int8/fsdp2/before/base/w2/memory": "pass",
        "control/float/fsdp1/before/base/w2/memory": "pass",
    }
    printed = cli("explain", "mine/int8/fsdp1/before", "--results", made_up(tmp_path / "r", cells))
    assert printed.partition("passed:")[2].split()[:2] == [list(cells)[3], "rerun:"]
