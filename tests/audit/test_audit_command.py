"""`qfsdp-matrix audit` as a user types it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from product import ROOT, recorded
from qfsdp_matrix.audit import text, verdicts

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
    assert printed.count("qfsdp-matrix audit: 1 fail, 5 pass (steps watched: 3, ranks: 2)") == 2
    assert "0.scale, on ranks 0, 1" in printed and "will load without its scales" in printed
    assert [path.read_text() for path in tmp_path.glob("store.child-*")] == ["None\n"] * 2
    assert sorted(path.name for path in out.iterdir()) == [
        "audit.json",
        "rank-0.json",
        "rank-1.json",
    ]
    assert len(json.loads((out / "rank-0.json").read_text())["models"]) == 1
    assert not any(str(tmp_path) in path.read_text() for path in out.iterdir())
    assert "FAIL    saved" in cli("audit", "--out", out, code=1)


def test_input_signals_and_a_users_sitecustomize_reach_the_job_and_no_process_is_left(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'my own'")
    script = (
        "import signal, sitecustomize, subprocess, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "left = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "print(left.pid, input(), sitecustomize.MINE, flush=True)\n"
        "time.sleep(600)"
    )
    process = start(
        tmp_path / "out", sys.executable, "-c", script, env={"PYTHONPATH": str(tmp_path)}
    )
    print("typed", file=process.stdin, flush=True)
    left, heard = process.stdout.readline().split(maxsplit=1)
    assert heard == "typed my own\n"
    process.send_signal(signal.SIGTERM)
    printed, _ = process.communicate(timeout=60)
    assert process.returncode == 3
    assert "6 unknown" in printed and "ended with status 7" in printed
    assert not psutil.pid_exists(int(left))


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


@pytest.mark.parametrize("kept", ["audit.json", "rank-*.json"])
def test_files_of_format_1_open(tmp_path, cli, kept):
    for path in STORED.glob(kept):
        shutil.copy(path, tmp_path)
    assert "1 fail, 5 pass" in cli("audit", "--out", tmp_path, code=1)


def test_a_thousand_ranks_of_which_one_differs_or_is_missing():
    first = json.loads((STORED / "rank-0.json").read_text())
    (model,) = first["models"]
    odd = model | {"digests": dict.fromkeys(model["digests"], "other")}
    records = [
        first | {"rank": rank, "world": 1024, "models": [odd if rank == 700 else model]}
        for rank in range(1024)
    ]
    check = verdicts.judge(records)["checks"]["ranks_agree"]
    assert (check["status"], check["ranks"]) == ("fail", [700])
    del records[700]
    check = verdicts.judge(records)["checks"]["ranks_agree"]
    assert (check["status"], check["reason"]) == ("unknown", "only 1023 of 1024 ranks made a step")


def test_each_finding_that_a_report_names_is_a_wrong_cell():
    statuses = {cell.id: cell.status for cell in recorded(ROOT / "reports/full.json").cells}
    named = [cell for advice in text.ADVICE.values() for cell in advice.findings.values()]
    assert {statuses[cell] for cell in named} == {"wrong"}
