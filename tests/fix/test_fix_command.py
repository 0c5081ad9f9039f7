"""`qfsdp-matrix fix` as a user types it."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from product import PROGRAM, ROOT
from qfsdp_matrix.shardable import patches

FIX, AUDIT = (*PROGRAM, "fix", "--"), (*PROGRAM, "audit", "--")
LOOP = (
    sys.executable,
    ROOT / "tests/launch.py",
    "2",
    sys.executable,
    Path(__file__).with_name("user_loop.py"),
)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


@pytest.mark.parametrize(
    "before",
    [(*AUDIT, *FIX), pytest.param((*FIX, *AUDIT), marks=pytest.mark.slow)],
    ids=["inside audit", "around audit"],
)
def test_a_plain_loop_passes_audit(tmp_path, before):
    done = run(*before, *LOOP, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    said = [line for line in done.stderr.splitlines() if "qfsdp-matrix fix" in line]
    assert said == ["qfsdp-matrix fix: prepared 1 Linear4bit layers for sharding."]
    imported = done.stdout.partition("imported:")[2].splitlines()[0].split()
    assert set(imported) == {"adapter", "audit", "shardable", "startup"}


@pytest.mark.slow
def test_that_loop_fails_audit_without_it(tmp_path):
    assert run(*AUDIT, *LOOP, cwd=tmp_path).returncode == 1


def test_the_job_is_the_process_itself(tmp_path):
    """So its status, signals, terminal and children are its own."""
    script = "echo $$; env; grep SigIgn /proc/$$/status; kill -USR1 $$"
    pipes = {"stdout": subprocess.PIPE, "text": True}
    job = subprocess.Popen([*FIX, "sh", "-c", script], **pipes)
    pid, *ours = job.communicate(timeout=60)[0].splitlines()
    assert (int(pid), job.returncode) == (job.pid, -signal.SIGUSR1)
    changed = set(ours) - set(run("sh", "-c", script).stdout.splitlines())
    assert {line.partition("=")[0] for line in changed} == {"PYTHONPATH", "QFSDP_FIX"}


def test_a_job_with_no_fsdp_is_told_so_by_a_python_that_lacks_this_package(tmp_path):
    import torch

    site = Path(torch.__file__).parents[1]  # on PYTHONPATH, its editable installs are not read
    python = Path(sys.base_prefix, "bin/python3")
    script = "import torch; torch.manual_seed(0); print(torch.nn.Linear(1, 1).bias.item())"
    done = run(*FIX, python, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.stderr == "qfsdp-matrix fix: changed nothing, as no model was sharded with FSDP.\n"
    torch.manual_seed(0)
    assert float(done.stdout) == torch.nn.Linear(1, 1).bias.item()


def test_a_process_without_torch_imports_nothing_of_ours(tmp_path):
    script = "import sys; print([name for name in sys.modules if name.startswith('qfsdp')])"
    done = run(*FIX, sys.executable, "-c", script, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_bad_usage(cli):
    assert "give the job after --" in cli("fix", code=2)
    assert "no such program" in cli("fix", "--", "no-such-trainer", code=2)


@pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: patch.target)
def test_each_patch_has_its_target_and_its_wrapper(patch):
    target = importlib.import_module(patch.module)
    for name in patch.target.split("."):
        target = getattr(target, name)
    assert callable(target) and callable(patches._wrapper(patch.wrapper))
