"""Nothing is lost, and no process is left, however a run ends."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from product import PROGRAM, TOY, cells_in, run, statuses, toy
from qfsdp_matrix.results import files

CELLS = toy("sound"), toy("hangs_if_watched"), toy("sound", "backward", "fsdp1/before/base")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(command, marker):
    environment = os.environ | {"TOY_HANGING": str(marker)}
    with subprocess.Popen(
        list(map(str, command)),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def stop_while_hanging(folder, how):
    command = *PROGRAM, "run", *CELLS, *TOY, "--device", "cpu", "--jobs", 1, "--out", folder
    with started(command, folder / "hanging") as process:
        wait_for((folder / "hanging").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        assert "sleep" in [member.name() for member in family]
        addresses = [
            c.laddr.ip for p in (psutil.Process(process.pid), *family) for c in p.net_connections()
        ]
        assert addresses and all("127.0.0.1" in address for address in addresses)
        process.send_signal(how)
        printed = process.communicate(timeout=30)[0]
    wait_for(lambda: not any(map(alive, family)), 15)
    assert not files.load(folder).complete
    assert statuses(cells_in(folder)) == {CELLS[0]: "pass"}
    return process.returncode, printed


def test_ctrl_c_saves_the_cells_and_a_new_run_keeps_them(cli, tmp_path):
    code, printed = stop_while_hanging(tmp_path, signal.SIGINT)
    assert code == 130
    assert "--resume" in printed
    assert "Traceback" not in printed

    earlier = (tmp_path / "results.json").read_text()
    printed = cli("run", toy("needs_a_package"), *TOY, "--out", tmp_path)
    [archive] = (tmp_path / "previous").iterdir()
    assert str(archive) in printed
    assert (archive / "results.json").read_text() == earlier


def test_resume_finishes_a_killed_run_unless_the_stack_changed(cli, tmp_path):
    stop_while_hanging(tmp_path, signal.SIGKILL)
    first = cells_in(tmp_path)[CELLS[0]]
    file = tmp_path / "results.json"
    saved = file.read_text()
    other = json.loads(saved)
    other["environment"]["packages"]["torch"] = "0.1"
    file.write_text(json.dumps(other))
    assert "torch: 0.1 ->" in cli("run", "--resume", "--out", tmp_path, code=2)
    assert json.loads(file.read_text()) == other

    file.write_text(saved)
    run(tmp_path, "--resume")
    assert files.load(tmp_path).complete
    assert list(statuses(cells_in(tmp_path)).values()) == ["pass"] * 3
    assert cells_in(tmp_path)[CELLS[0]] == first


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_torchrun_spreads_a_case_over_its_agents(tmp_path):
    job = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    own = "run", toy("sound"), *TOY, "--device", "cpu", "--no-code", "--out", tmp_path
    command = sys.executable, "-m", "torch.distributed.run", *job, "-m", "qfsdp_matrix", *own
    with started(command, tmp_path / "hanging") as process:
        printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0, printed
    assert statuses(cells_in(tmp_path)) == {toy("sound"): "pass"}
    assert printed.count("1 cell in") == 1  # two runs of their own would each have said it


@contextmanager
def two_nodes(folder, *arguments, second=()):
    port = free_port()

    def command(node, extra):
        place = (
            "--nnodes",
            2,
            "--node-rank",
            node,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        )
        own = "run", *arguments, *extra, *TOY, "--device", "cpu", "--out", folder
        return sys.executable, "-m", "torch.distributed.run", *place, "-m", "qfsdp_matrix", *own

    marker = folder / "hanging"
    with started(command(0, ()), marker) as first, started(command(1, second), marker) as other:
        yield first, other


@pytest.mark.slow
def test_two_nodes_survive_a_crash_and_resume_after_losing_one(tmp_path):
    cells = toy("segfaults"), toy("sound", "reshard"), toy("hangs")
    with two_nodes(tmp_path, *cells) as (first, second):
        wait_for((tmp_path / "hanging").exists)
        [agent] = psutil.Process(second.pid).children()
        agent.kill()
        assert "rank 1 was lost" in first.communicate(timeout=60)[0]
    assert list(statuses(cells_in(tmp_path)).values()) == ["crash", "pass"]
    assert not files.load(tmp_path).complete

    with two_nodes(tmp_path, *cells, "--resume", "--timeout", 4) as nodes:
        printed = [node.communicate(timeout=120)[0] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], printed
    results = files.load(tmp_path)
    assert (results.complete, results.run.nodes) == (True, 2)
    assert [(c.status, c.rank) for c in results.cells] == [
        ("crash", 1),
        ("pass", None),
        ("hang", 1),
    ]


@pytest.mark.slow
def test_nodes_that_differ_are_refused(tmp_path):
    with two_nodes(tmp_path, "toy/sound", second=("--check", "forward")) as (first, _):
        assert "rank 1 has another stack" in first.communicate(timeout=120)[0]
    assert not (tmp_path / "results.json").exists()
