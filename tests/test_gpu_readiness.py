"""What a first run on GPUs, several nodes or another torch would meet, as far as a CPU shows it."""

import ast
import heapq
import os
import re
import socket
import subprocess
import sys
from functools import cache, partial

import pytest
import torch
import yaml

import gpu_smoke
from product import ROOT, cells_in, program, recorded
from qfsdp_adapters.torchao import Torchao
from qfsdp_matrix.analysis import caveats, notes
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.plan import cell_ids
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results.cells import Cell, Environment
from qfsdp_matrix.runner import addresses, environment, rank, schedule


@pytest.mark.parametrize("name", ["int8_training", "bitnet_training"])
def test_quantized_training_turns_foreach_off(name):
    [recipe] = [recipe for recipe in Torchao.recipes if recipe.name == name]
    for kind in ("SGD", "AdamW"):
        optimizer = Torchao().optimizer(kind, recipe)([torch.nn.Parameter(torch.ones(1))], lr=1)
        assert optimizer.defaults["foreach"] is False


def test_offload_gets_a_group_that_carries_cpu_tensors():
    for scenario, backend in {"cpu_offload": "cpu:gloo,cuda:nccl", "base": "nccl"}.items():
        cpu_too = plugins.suite().placement([scenario]).cpu_collectives
        assert (rank.collectives("cuda", cpu_too), rank.collectives("cpu", cpu_too)) == (
            backend,
            "gloo",
        )


def obstacle(backend, recipe, capability, **packages):
    here = Environment(device="cuda", packages=packages, gpu_capability=capability)
    own = plugins.installed()[backend]
    return environment.obstacle(own, own.recipes[recipe], here)


def test_what_is_missing_is_named_with_the_way_to_get_it(monkeypatch, tmp_path):
    int4 = "torchao", "int4_weight_only", (9, 0)
    assert "`pip install torchao` gets it" in obstacle(*int4)
    for placeholder in {}, {"mslk": "0.0.0"}:
        assert "'mslk>=1' --index-url" in obstacle(*int4, torchao="0.18", **placeholder)
    assert obstacle(*int4, torchao="0.18", mslk="1.3.0+cu130") is None
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    modelopt = {"nvidia-modelopt": "0.49"}
    assert "install the CUDA toolkit" in obstacle("modelopt", "nvfp4", (8, 0), **modelopt)
    assert obstacle("modelopt", "nvfp4", (8, 9), **modelopt) is None
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(mode=0o755)
    assert obstacle("modelopt", "nvfp4", (8, 0), **modelopt) is None


# modelopt's loader, as far as torch's lock: it takes that, and is killed or goes on.
BUILD = """
import os, sys, types
from torch.utils import cpp_extension, file_baton
from qfsdp_adapters.modelopt import Modelopt

def build():
    folder = cpp_extension._get_build_directory("modelopt_cuda_ext", False)
    baton = file_baton.FileBaton(os.path.join(folder, "lock"))
    assert baton.try_acquire(), "torch would wait for this lock for ever"
    if os.getpid() != parent:
        os._exit(9)
    baton.release()

calls = dict.fromkeys(["get_cuda_ext", "get_cuda_ext_fp8", "get_cuda_ext_mx"], build)
extensions = types.SimpleNamespace(**calls)
sys.modules["modelopt.torch.quantization"] = types.SimpleNamespace(extensions=extensions)
parent = os.getpid()
if os.fork():
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 9
Modelopt().preload("cuda")
"""


def test_a_killed_build_holds_up_no_later_run(tmp_path):
    someone_elses = tmp_path / "modelopt_cuda_ext/lock"
    someone_elses.parent.mkdir()
    someone_elses.touch()
    variables = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", BUILD], env=variables, check=True)
    assert someone_elses.exists()


def test_a_hosts_own_loopback_name_gives_way_to_what_its_peers_see(monkeypatch):
    assert addresses.reachable("127.0.1.1", ["127.0.1.1", "192.0.2.7"]) == "192.0.2.7"
    assert addresses.reachable("192.0.2.1", ["192.0.2.7"]) == "192.0.2.1"
    assert addresses.reachable("127.0.0.1", ["127.0.0.1"]) == "127.0.0.1"
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert addresses.gloo_interface("127.0.0.1") == {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def test_private_names_are_imported_only_where_their_loss_is_noticed():
    found = []
    for file in (
        f for top in ("qfsdp_matrix", "cases", "adapters") for f in (ROOT / top).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(file.read_text())) if file.stem != "torch_private" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{a.name}".lstrip(".") for a in node.names)
                found += [(file.name, n) for n in names if n.startswith("torch.") and "._" in n]
    assert found == []


ADAPTER = """
import json, sys
import torch
from qfsdp_adapters.control import Control

class Poisoned(Control):
    name = "poisoned"

    def quantize_before_shard(self, model, recipe, calibrate):
        if "poison" in vars(json):
            raise RuntimeError("a later check ran in the poisoned process")
        def forward(layer, inputs):
            if not layer.training and torch.distributed.is_initialized():
                json.poison = 1  # where, like a CUDA context, no snapshot looks
                raise RuntimeError("CUDA error: device-side assert triggered")
        model.register_forward_pre_hook(forward)
        return model

class Moved(Control):
    name = "moved"

    def preload(self, device):
        sys.modules["torch._inductor.config"] = None
"""


@pytest.mark.slow
def test_a_cuda_error_replaces_the_ranks_and_a_moved_name_is_our_fault(tmp_path):
    (tmp_path / "odd.py").write_text(ADAPTER)
    poisoned = [
        f"poisoned/float/fsdp2/before/base/w2/{check}" for check in ("inference", "backward")
    ]
    moved = "moved/float/fsdp2/before/compile/w2/forward"
    flags = [f"--adapter={tmp_path}/odd.py:{name}" for name in ("Poisoned", "Moved")]
    program("run", *poisoned, moved, *flags, "--no-code", "--device=cpu", "--out", tmp_path, code=1)
    cells = cells_in(tmp_path)
    assert [cells[i].status for i in (*poisoned, moved)] == ["error", "pass", "harness_error"]
    assert "lacks a private name" in cells[moved].message


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
def test_a_gpu_that_torch_cannot_use_gives_a_cpu_run_that_says_why(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(environment, "_why_no_gpu", cache(environment._why_no_gpu.__wrapped__))
    assert environment.choose_device("auto") == "cpu"
    assert "cannot use this machine's GPU" in capsys.readouterr().err
    with pytest.raises(UsageError, match="cannot use"):
        environment.choose_device("cuda")


def test_ranks_that_share_a_gpu_are_not_all_the_first(monkeypatch):
    from qfsdp_cases.stacks.accelerated import local_rank

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert [local_rank(rank, 0) for rank in range(2)] == [0, 1]


def test_a_pass_on_a_cpu_cites_what_was_reported_on_gpus():
    full = recorded("full.json")
    on_gpus = full.model_copy(update={"environment": Environment(device="cuda", packages={})})
    cited = [cell for cell in full.cells if cell.status == "pass" and notes.gpu_warnings(cell)]
    warnings = {text for cell in cited for text in caveats.of_cell(cell, full) if "https:" in text}
    assert len(warnings) == len(notes._FILE["gpu"])
    assert not any("https:" in text for text in caveats.of_cells(cited, on_gpus))


# About what a check takes on CPU ranks, over the time of `checkpoint`. Those not named take half.
COSTS = {"training_loop": 4, "resume": 3, "adapter_resume": 2.5, "optimizer": 2, "reshard": 2}
COSTS |= {"memory": 1, "checkpoint": 1}


def share_in_use(rounds, suite, gpus):
    """Of imitated GPUs, of which one is in use while a rank runs on it."""
    used = elapsed = 0
    for plan, gpu_sets in rounds:
        assert len({gpu for own in gpu_sets for gpu in own}) == sum(map(len, gpu_sets))
        backlog = schedule._Backlog(plan)
        workers = [(0, index, None) for index in range(len(gpu_sets))]  # when each is next free
        while workers:
            clock, index, backend = heapq.heappop(workers)
            if case := backlog.take(backend):
                for check in plan[case]:
                    launches = suite.launches(case, check)
                    assert max(launches) <= len(gpu_sets[index])
                    cost = 0 if case.is_op else COSTS.get(check, 0.5)
                    clock += cost
                    used += cost * sum(launches) / len(launches)
                heapq.heappush(workers, (clock, index, case.backend))
        elapsed += clock
    return used / (elapsed * len(gpus))


def test_full_keeps_eight_gpus_busy():
    matrix, gpus = Matrix(Selection(profile="full")), list("01234567")
    rounds = list(schedule.rounds(matrix.plan, matrix.suite, gpus, 8))
    dealt = [cell for part, _ in rounds for cell in cell_ids(part)]
    assert sorted(dealt) == sorted(cell_ids(matrix.plan))
    assert share_in_use(rounds, matrix.suite, gpus) >= 0.85
    assert share_in_use([(matrix.plan, [gpus])], matrix.suite, gpus) < 0.35


def test_a_gpu_run_that_fails_is_kept_and_published():
    gpu, newest = (
        yaml.safe_load((ROOT / f".github/workflows/{name}.yml").read_text())
        for name in ("gpu", "newest")
    )
    assert "!cancelled()" in gpu["jobs"]["matrix"]["steps"][-1]["if"]
    triggers = newest[True]  # which is how YAML reads `on`
    assert triggers["workflow_run"] == {"workflows": [gpu["name"]], "types": ["completed"]}
    assert "--status success" not in str(newest)


@pytest.mark.parametrize("parts", [1, 3, 5])
def test_the_smoke_tests_parts_hold_every_step_once_and_in_order(parts):
    steps = gpu_smoke.steps()
    cut = [gpu_smoke.part_of(steps, part + 1, parts) for part in range(parts)]
    assert all(cut) and [step for part in cut for step in part] == steps


def test_the_smoke_test_fails_only_on_our_own_faults():
    def cell(scenario, status, stage="forward", recipe="bitsandbytes/qlora"):
        return Cell(id=f"{recipe}/fsdp2/before/{scenario}/w2/forward", status=status, stage=stage)

    ours = [
        cell("shardable", "wrong"),
        cell("base", "harness_error"),
        cell("base", "error", recipe="control/float"),
    ]
    theirs = [cell("base", "wrong"), cell("shardable", "error", "reference")]
    assert gpu_smoke.our_faults(ours + theirs) == ours


def test_the_smoke_test_names_what_failed_and_what_it_did_not_reach(tmp_path):
    def interrupted(smoke):
        raise KeyboardInterrupt

    runs = {
        "a": lambda smoke: f"status {smoke.call('true')}",
        "b": partial(gpu_smoke.tests, "no_such_file.py"),
        "c": interrupted,
    }
    steps = [gpu_smoke.Step(name, run, "log", 1) for name, run in runs.items()]
    with pytest.raises(KeyboardInterrupt):
        gpu_smoke.run_steps(steps, gpu_smoke.Smoke("cpu", tmp_path, tmp_path))
    summary = (tmp_path / "summary.txt").read_text()
    assert re.search("a: passed: status 0.*\nb: failed: pytest.*\nc: not reached\n", summary)
