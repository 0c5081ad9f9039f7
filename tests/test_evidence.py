"""Telling a refusal, normalising a message, and weighing what the ranks report. No rank runs."""

import multiprocessing
import signal
from types import SimpleNamespace

import pytest

from qfsdp_cases.kit import tensors
from qfsdp_cases.stages import Stages
from qfsdp_matrix import Adapter, Unsupported
from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.results.signatures import normalize
from qfsdp_matrix.runner import evidence
from qfsdp_matrix.runner.messages import Reply, Stage
from qfsdp_matrix.runner.rank_group import RankGroup
from qfsdp_matrix.suite import SubjectError


def raised_in(package, error):
    try:
        exec(compile("raise error", f"/env/site-packages/{package}/layer.py", "exec"))
    except Exception as caught:
        return evidence.from_exception(caught)


@pytest.mark.parametrize(
    ("package", "error", "status"),
    [
        ("lib", NotImplementedError("FSDP is not supported"), "unsupported"),
        ("lib", ValueError("Unsupported: a sharded weight"), "unsupported"),
        ("lib", Unsupported("no"), "unsupported"),
        ("torch", NotImplementedError("FSDP is not supported"), "error"),
        ("lib", NotImplementedError("aten.split is not supported on a DTensor"), "error"),
        ("lib", ValueError("float64 is not supported"), "error"),
        ("lib", RuntimeError("CUDA error: out of memory"), "untested"),
    ],
)
def test_only_a_deliberate_refusal_to_shard_is_unsupported(package, error, status):
    outcome = raised_in(package, error)
    assert (outcome.status, outcome.frame) == (status, f"{package}/layer.py:<module>")


@pytest.mark.parametrize(
    ("line", "fits"),
    [
        ("import json.gone", False),
        ("from json import gone", False),
        ("json.gone", False),
        ("json.JSONDecoder(gone=1)", False),
        ("import no_such_library", True),
        ("json.loads('{')", True),
        ("json.JSONDecoder().gone", True),
    ],
)
def test_only_an_adapters_own_lookup_is_a_misfit(line, fits):
    names = {"__name__": "mine", "Adapter": Adapter}
    source = f"import json\nclass Mine(Adapter): pass\ndef call(): {line}\ncall()"
    for code, expected in ((source, not fits), (source.replace("(Adapter)", ""), False)):
        with pytest.raises(Exception) as raised:
            exec(compile(code, "/env/site-packages/mine.py", "exec"), dict(names))
        outcome = evidence.from_exception(raised.value)
        assert (outcome.is_misfit, outcome.status == "error") == (expected, not expected)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("size [128, 256] at 0x7f3a", "size [64] at 0x55", True),
        ("got torch.float32 and torch.uint8", "got torch.bfloat16 and torch.int8", True),
        ("blocks.0._fsdp_wrapped_module.up.weight is 1-D", "head.bias is 1-D\nmore", True),
        ("got torch.float32 and torch.uint8", "got torch.float32 and torch.bfloat16", False),
        ("no aten.split", "no aten.view", False),
        ("Linear4bit failed", "Linear8bit failed", False),
    ],
)
def test_a_message_is_normalised_to_its_kind(one, other, same):
    assert (normalize(one) == normalize(other)) == same


def test_a_death_is_a_crash_unless_memory_ran_out():
    log = "what():  size mismatch\nFatal Python error: Aborted"
    assert evidence.from_death(-signal.SIGABRT, log).message.endswith("SIGABRT: size mismatch")
    assert evidence.from_death(-signal.SIGKILL, "").status == "crash"
    assert evidence.from_death(-signal.SIGKILL, "", out_of_memory=True).status == "untested"


def reply(rank, status, **flags):
    raised = status in ("error", "crash")
    return Reply(rank, Outcome(status=status, message=f"rank {rank}"), raised, **flags)


@pytest.mark.parametrize(
    ("replies", "status", "rank", "intact"),
    [
        ([reply(0, "error", transport=True), reply(1, "error")], "error", 1, False),
        ([reply(0, "error"), reply(1, "crash", damaged=True)], "crash", 1, False),
        ([reply(1, "error"), reply(0, "error")], "error", 0, True),
        ([reply(0, "pass"), reply(1, "error")], "error", 1, False),
        ([reply(0, "untested"), reply(1, "wrong")], "wrong", 1, True),
        ([reply(0, "pass"), reply(1, "pass")], "pass", None, True),
    ],
)
def test_the_root_cause_outweighs_what_its_peers_saw(replies, status, rank, intact):
    (ours, host), (stop, _stopper) = multiprocessing.Pipe(), multiprocessing.Pipe()
    group = RankGroup([SimpleNamespace(connection=ours)], stop, timeout=5)
    for message in (Stage(0, "shard", True), Stage(1, "shard", True), *replies):
        host.send(message)
    outcome = group.begin(SimpleNamespace(ranks=2)).outcome
    assert (outcome.status, outcome.rank, group.intact) == (status, rank, intact)


def test_pythons_own_word_unsupported_is_no_refusal():
    code = compile("type('DTensor', (), {})() + 1", "/env/site-packages/lib/layer.py", "exec")
    with pytest.raises(TypeError, match=r"unsupported operand.*DTensor") as caught:
        exec(code)
    assert evidence.from_exception(caught.value).status == "error"


def test_an_exception_in_the_kits_own_probe_is_ours():
    with pytest.raises(AttributeError), Stages(lambda *_: None).under_test():
        tensors.same_bits(None, None)
    with pytest.raises(SubjectError), Stages(lambda *_: None).under_test():
        raise AttributeError
