"""Describes this machine and its stack, and what can run on it."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from qfsdp_matrix.adapter import Recipe
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning.plugins import Backend
from qfsdp_matrix.results.cells import Environment

# The features by which torch and the backends choose their kernels.
_FEATURES = re.compile(r"avx2|avx512(f|_bf16|_fp16|_vnni)|avx_vnni|amx_\w+|asimd|sve2?|bf16|i8mm")


def version(name: str) -> str | None:
    """A distribution's version, with the commit if it was installed from git."""
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    return f"{distribution.version} ({commit[:10]})" if commit else distribution.version


@cache
def _why_no_gpu() -> str:
    """Empty if a GPU works. `device_count` also counts those whose driver is too old.

    Another process tries it, since one that has started CUDA cannot fork ranks that use it.
    """
    if not torch.cuda.device_count():
        return "finds no GPU on this machine"
    command = [sys.executable, "-c", "import torch; torch.cuda.init()"]
    tried = subprocess.run(command, capture_output=True, text=True, check=False)
    reason = tried.stderr.strip().rpartition("\n")[2]
    return f"cannot use this machine's GPU ({reason})" if tried.returncode else ""


def choose_device(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    if not (reason := _why_no_gpu()):
        return "cuda"
    if asked == "cuda":
        raise UsageError(f"--device cuda: torch {torch.__version__} {reason}")
    if torch.cuda.device_count():
        print(f"Running on the CPU, since torch {torch.__version__} {reason}.", file=sys.stderr)
    return "cpu"


def describe(device: str, packages: Iterable[str]) -> Environment:
    names = ["qfsdp-matrix", *packages]
    cpuinfo = Path("/proc/cpuinfo")
    cpu = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    model = re.search(r"model name\s*: (.*)", cpu)
    environment = Environment(
        device=device,
        packages={"torch": str(torch.__version__)} | {n: v for n in names if (v := version(n))},
        python=platform.python_version(),
        cpu=model[1] if model else platform.machine(),
        cpu_features=sorted({word for word in cpu.split() if _FEATURES.fullmatch(word)}),
        collectives="gloo",
    )
    if device == "cuda":
        environment.gpu = torch.cuda.get_device_name(0)
        environment.gpu_capability = torch.cuda.get_device_capability(0)
        environment.collectives = "nccl " + ".".join(map(str, torch.cuda.nccl.version()))
        environment.ranks_per_gpu = 1
    return environment


def obstacle(
    backend: Backend, recipe: Recipe, environment: Environment, also: Iterable[str] = ()
) -> str | None:
    """Why this machine cannot test the recipe, if it cannot, and how to get what it lacks."""
    gpu = environment.gpu_capability or (0, 0)
    if (needed := recipe.cuda_capability) and gpu < needed:
        return f"needs a CUDA GPU of compute capability {needed[0]}.{needed[1]} or later"
    for need in map(Requirement, (*backend.packages, *recipe.packages, *also)):
        have = environment.packages.get(need.name)
        install = f"`pip install {shlex.quote(str(need))}` gets it"
        if recipe.install and need in map(Requirement, recipe.packages):
            install = recipe.install
        if have is None:
            return f"{need.name} is not installed; {install}"
        if not need.specifier.contains(have.split()[0], prereleases=True):
            return f"needs {need}, and {have} is installed; {install}"
    if recipe.nvcc_below and gpu < recipe.nvcc_below and not _has_nvcc():
        return (
            "on this GPU the library compiles its kernels, and nvcc is missing; install the CUDA"
            f" toolkit {torch.version.cuda} and set CUDA_HOME"
        )
    return None


def _has_nvcc() -> bool:
    """Where torch's extension loader looks."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin"] if home else [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return bool(shutil.which("nvcc", path=os.pathsep.join(places)))
