"""Tests, lint and the long runs. Arguments after `--` go to the session's command."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]

ROOT = Path(__file__).parent
DISTRIBUTIONS = {
    "torchao": "torchao",
    "bitsandbytes": "bitsandbytes",
    "modelopt": "nvidia-modelopt",
}
# What some releases import without declaring it.
UNDECLARED = {"modelopt": ("requests", "huggingface_hub")}
BACKENDS = ".[torchao,bitsandbytes,modelopt]"
BENCHMARKS = ("commits", "launchers", "native", "shardable")
# torch, torchao, bitsandbytes and modelopt. The pinned stack is reports/baseline.json.
STACKS = {
    "oldest": ("2.11.0", "0.16.0", "0.49.0", "0.47.1"),
    "older": ("2.13.0", "0.17.0", "0.49.2", "0.48.1"),
    "torch-2.15": ("2.15.0", "0.18.0", "0.50.2", "0.49.0"),
    "torch-2.16": ("2.16.0", "0.18.0", "0.50.2", "0.49.0"),
}


def install(session: nox.Session, target: str) -> None:
    """The pinned stack. With --no-venv, whatever is installed beside nox is used instead."""
    if session.venv_backend != "none":
        session.install("-c", "constraints.txt", "-e", target)


def python(session: nox.Session, *arguments: str | Path) -> None:
    session.run(sys.executable if session.venv_backend == "none" else "python", *arguments)


def program(session: nox.Session, *arguments: str | Path) -> None:
    python(session, "-m", "qfsdp_matrix", *arguments)


def record(session: nox.Session, file: Path, *arguments: str) -> None:
    """Run the matrix, and keep its compact record."""
    out = Path("qfsdp-results", file.stem)
    program(session, "run", "--out", out, *arguments)
    program(session, "report", out, "--format", "record", "--out", out)
    file.parent.mkdir(exist_ok=True)
    shutil.copy(out / "record.json", file)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code; mypy and the direction of imports on the source."""
    install(session, ".[dev]")
    python(session, "-m", "ruff", "check")
    python(session, "-m", "ruff", "format", "--check")
    python(session, "-m", "mypy")
    python(session, "-c", "from importlinter.cli import lint_imports_command as main; main()")


@nox.session
def tests(session: nox.Session) -> None:
    """The harness's own tests."""
    install(session, ".[dev]")
    python(session, "-m", "pytest", *session.posargs)


@nox.session
def matrix(session: nox.Session) -> None:
    """`qfsdp-matrix run` on the pinned stack."""
    install(session, BACKENDS)
    program(session, "run", *session.posargs)


@nox.session
def profile(session: nox.Session) -> None:
    """Run the default profile, and gate it on reports/baseline.json."""
    install(session, BACKENDS)
    out = "qfsdp-results/profile"
    program(session, "run", "--device", "cpu", "--out", out, *session.posargs)
    program(session, "gate", "reports/baseline.json", out, "--waivers", "reports/waivers.toml")


@nox.session
def gpu(session: nox.Session) -> None:
    """The matrix on CUDA. It fails if there is no GPU."""
    install(session, BACKENDS)
    program(session, "run", *session.posargs, "--device", "cuda")


@nox.session
def baseline(session: nox.Session) -> None:
    """Record reports/baseline.json again or, with `-- full`, reports/full.json."""
    install(session, BACKENDS)
    name, profile = ("full", "full") if session.posargs == ["full"] else ("baseline", "default")
    record(session, Path(f"reports/{name}.json"), "--profile", profile, "--device", "cpu")


@nox.session
def docs(session: nox.Session) -> None:
    """Write the tables of docs/findings.md from the notes and the recorded runs."""
    install(session, ".")
    runs = sorted(Path("reports").rglob("*.json"))
    python(session, "-m", "qfsdp_matrix.report.known_faults", "docs/findings.md", *runs)


@nox.session
def report(session: nox.Session) -> None:
    """Render site/index.html from the given results, followed by the recorded runs."""
    install(session, ".")
    recorded = ["reports/full.json", "reports/gpu.json", *sorted(Path("reports/sweep").iterdir())]
    program(session, "report", *session.posargs, *map(str, recorded), "--out", "site")


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in BENCHMARKS])
def benchmark(session: nox.Session, name: str) -> None:
    """Ratios within one run. It fails on a missed target."""
    install(session, BACKENDS)
    python(session, f"benchmarks/{name}.py", *session.posargs)


@nox.session(venv_backend="uv|virtualenv")
@nox.parametrize("stack", [nox.param(name, id=name) for name in STACKS])
def sweep(session: nox.Session, stack: str) -> None:
    """The default profile on each of STACKS, recorded under reports/sweep."""
    if session.venv_backend == "none":
        session.error("sweep installs other versions, so it needs its own environment")
    names = "torch", *DISTRIBUTIONS.values()
    session.install(
        ".",
        *UNDECLARED["modelopt"],
        *(f"{n}=={v}" for n, v in zip(names, STACKS[stack], strict=True)),
    )
    record(session, Path(f"reports/sweep/{stack}.json"), "--device", "cpu", *session.posargs)
    shutil.rmtree(session.virtualenv.location)  # each takes about 6 GB


def requirement(distribution: str, revision: str, start: str) -> str:
    """What pip takes for a version, a git URL or a local checkout."""
    if "://" in revision:
        return f"{distribution} @ git+{revision.removeprefix('git+')}"
    if (checkout := Path(start, os.path.expanduser(revision))).is_dir():
        return str(checkout.resolve())
    if not revision.lstrip("v")[:1].isdigit():
        raise ValueError(f"{revision!r} is not a version, a git URL or a folder")
    return f"{distribution}=={revision}"


@nox.session
def gate(session: nox.Session) -> None:
    """Run two revisions of a backend here, and gate the head on the base."""
    parser = argparse.ArgumentParser(prog="nox -s gate --", allow_abbrev=False)
    parser.add_argument("backend", choices=DISTRIBUTIONS)
    for revision in ("base", "head"):
        parser.add_argument(revision, help="a version, a git URL (with @REF) or a local checkout")
    parser.add_argument("--torch", help="the version of torch, if not the pinned one")
    parser.add_argument("--waivers", help="as for `qfsdp-matrix gate`")
    parser.add_argument("--markdown", help="append the verdict to this file")
    parser.epilog = "Other arguments go to `qfsdp-matrix run`."
    args, selection = parser.parse_known_args(session.posargs)
    if session.venv_backend == "none":
        session.error("gate installs other versions, so it needs its own environment")
    start, distribution = session.invoked_from, DISTRIBUTIONS[args.backend]
    try:
        wanted = {n: requirement(distribution, getattr(args, n), start) for n in ("base", "head")}
    except ValueError as error:
        session.error(str(error))

    pins = (ROOT / "constraints.txt").read_text().splitlines()
    torch = f"torch=={args.torch}" if args.torch else next(p for p in pins if "torch==" in p)
    session.install(".", torch, "setuptools", "wheel")
    out = Path("qfsdp-results/gate")
    for name, revision in wanted.items():
        # pip would keep the base if the head had the same version number.
        python(session, "-m", "pip", "uninstall", "-q", "-y", distribution)
        # torchao's build imports torch, which an isolated build does not have.
        isolation = ["--no-build-isolation"] if args.backend == "torchao" else []
        session.install(torch, revision, *UNDECLARED.get(args.backend, ()), *isolation)
        program(session, "run", "--backend", args.backend, "--out", out / name, *selection)
    files = {"--waivers": args.waivers, "--markdown": args.markdown}
    options = [f"{flag}={Path(start, file)}" for flag, file in files.items() if file]
    program(session, "gate", out / "base", out / "head", *options)
