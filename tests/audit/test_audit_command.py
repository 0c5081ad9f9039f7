"""`qfsdp-matrix audit` as a user types it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from product import ROOT, recorded
from qfsdp_matrix import audit
from qfsdp_matrix.audit import calls, checks, files, verdicts

JOB = Path(__file__).with_name("user_job.py")
STORED = ROOT / "tests/data/audit_format_1"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


def start(folder, *job, **options):
    command = [sys.executable, "-m", "qfsdp_matrix", "audit", "--out", folder, "--", *job]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | options.pop("env", {})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes, **options)


@pytest.mark.parametrize(
    "launcher",
    [(), pytest.param((*TORCHRUN, "--nproc-per-node=2"), marks=pytest.mark.slow)],
    ids=["spawn", "torchrun"],
)
def test_a_job_with_a_fault(tmp_path, cli, launcher):
    out = tmp_path / "my audit"
    process = start(out, sys.executable, *launcher, JOB, tmp_path / "store")
    printed, errors = process.communicate(timeout=120)
    assert process.returncode == 1, printed + errors
    assert printed.count("(steps watched: 3, ranks: 2)") == 2
    assert "0.scale, on ranks 0, 1" in printed and "will load without them" in printed
    assert [path.read_text() for path in tmp_path.glob("store.child-*")] == ["None\n"] * 2
    assert {path.name for path in out.glob("*.json")} == {
        "audit.json",
        "rank-0.json",
        "rank-1.json",
    }
    assert len(json.loads((out / "rank-0.json").read_text())["models"]) == 1
    assert not any(str(tmp_path) in path.read_text() for path in out.iterdir())
    assert "FAIL    saved" in cli("audit", "--out", out, code=1)

    # The next job dies while it loads.
    audit.watch(out)
    calls.listeners[-1].__self__.close()
    assert "8 unknown" in cli("audit", "--out", out, code=3)


def test_input_signals_and_a_users_sitecustomize_reach_the_job(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'my own'")
    script = (
        "import signal, sitecustomize, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "print(input(), sitecustomize.MINE, flush=True)\n"
        "time.sleep(600)"
    )
    process = start(
        tmp_path / "out", sys.executable, "-c", script, env={"PYTHONPATH": str(tmp_path)}
    )
    print("typed", file=process.stdin, flush=True)
    assert process.stdout.readline() == "typed my own\n"
    process.send_signal(signal.SIGTERM)
    printed, _ = process.communicate(timeout=60)
    assert process.returncode == 3
    assert "8 unknown" in printed and "ended with status 7" in printed
    assert "PYTHONPATH" in printed and "audit.watch(FOLDER)" in printed


@pytest.mark.parametrize("ending", ["exit", "SIGTERM"])
def test_a_process_that_is_still_at_work_may_finish(tmp_path, ending):
    """It waits until the audit has ended, and then writes to its standard error."""
    left = "until [ -e go ]; do sleep 0.05; done; echo uploaded >&2 && touch done"
    job = f"({left}) & echo started; " + ("wait" if ending == "SIGTERM" else "")
    process = start("out", "sh", "-c", job, cwd=tmp_path)
    assert process.stdout.readline() == "started\n"
    if ending == "SIGTERM":
        process.send_signal(signal.SIGTERM)
    try:
        assert process.wait(60) == 3
    finally:
        (tmp_path / "go").touch()
    assert process.communicate(timeout=60)[1] == "uploaded\n"
    assert (tmp_path / "done").exists()


def test_a_second_node_deletes_nothing_and_half_of_the_ranks_are_no_pass(tmp_path, cli):
    record = json.loads((STORED / "rank-0.json").read_text())
    record["models"][0]["lost"] = []
    (tmp_path / "rank-0.json").write_text(json.dumps(record))
    assert "Only 1 of 2 ranks have written here" in cli("audit", "--out", tmp_path, code=3)
    assert "No rank has written" in cli("audit", "--out", tmp_path, "--", "true", code=3)
    assert (tmp_path / "rank-0.json").exists()


def test_a_load_that_one_rank_is_still_at_is_no_failure():
    records = files.read_ranks(STORED)
    for record in records:
        record.format, record.storage.restored = 2, 4 if record.rank == 0 else 0
    for is_running, status in (True, "unknown"), (False, "fail"):
        assert verdicts.judge(records, is_running)["checks"]["resumed"]["status"] == status


@pytest.mark.slow
def test_an_evaluation_before_training_says_nothing_of_training(tmp_path):
    process = start(tmp_path, sys.executable, JOB, tmp_path / "store", env={"EVALUATE_FIRST": "1"})
    early, rest = process.communicate(timeout=120)[0].split("qfsdp-matrix audit:")[1:3]
    assert "forwards watched: 3" in early and "n/a     learns" in early
    assert "steps watched: 3" in rest and "pass    learns" in rest


def test_the_error_of_a_job_that_dies_is_explained(tmp_path, cli):
    traceback = ROOT / "tests/data/tracebacks/mx_weights.txt"
    job = "sh", "-c", 'cat "$0" >&2; exit 1', traceback
    assert cli("explain", "--error", traceback) in cli(
        "audit", "--out", tmp_path, "--", *job, code=3
    )


def test_bad_usage_loses_nothing(tmp_path, cli):
    assert "after --" in cli("audit", code=2)
    assert "no such program" in cli("audit", "--out", tmp_path, "--", "no-such-trainer", code=2)
    assert "no folder" in cli("audit", "--out", tmp_path / "missing", code=2)
    assert "from 1" in cli("audit", "--steps", "0", "--", "true", code=2)
    (tmp_path / "rank-0.json").write_text("[]")
    assert "not a rank's record" in cli("audit", "--out", tmp_path, "--", "true", code=2)
    assert (tmp_path / "rank-0.json").read_text() == "[]"
    (tmp_path / "rank-0.json").rename(tmp_path / "audit.json")
    for job in ("--", "true"), ():
        assert "not an audit's report" in cli("audit", "--out", tmp_path, *job, code=2)
    assert (tmp_path / "audit.json").read_text() == "[]"


@pytest.mark.parametrize("kept", ["audit.json", "rank-*.json"])
def test_files_of_format_1_open(tmp_path, cli, kept):
    for path in STORED.glob(kept):
        shutil.copy(path, tmp_path)
    printed = cli("audit", "--out", tmp_path, code=1)
    assert "FAIL    saved" in printed and "0.scale" in printed and "pass    learns" in printed


def test_a_thousand_ranks_of_which_one_differs_or_is_missing():
    first = files.read_ranks(STORED)[0]
    (model,) = first.models
    odd = replace(model, digests=dict.fromkeys(model.digests, "other"))
    records = [
        replace(first, rank=rank, world=1024, models=[odd if rank == 700 else model])
        for rank in range(1024)
    ]
    check = verdicts.judge(records)["checks"]["ranks_agree"]
    assert (check["status"], check["ranks"]) == ("fail", [700])
    del records[700]
    report = verdicts.judge(records)
    assert report["checks"]["ranks_agree"]["status"] == "unknown"
    assert report["gap"].startswith("Only 1023 of 1024 ranks")


def test_each_finding_that_a_report_names_is_a_wrong_cell():
    statuses = {cell.id: cell.status for cell in recorded(ROOT / "reports/full.json").cells}
    tables = [getattr(getattr(checks, name), "FINDINGS", {}) for name in checks.CHECKS]
    named = [checks.intact.REWRITTEN, *(cell for table in tables for cell in table.values())]
    assert {statuses[cell] for cell in named} == {"wrong"}
