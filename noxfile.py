"""Tests, lint and the long runs. Arguments after `--` go to the session's command."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import nox

# nox may run where this package is not installed. These two need only what nox itself does.
sys.path.insert(0, str(Path(__file__).parent))
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import distributions

nox.options.sessions = ["lint", "tests"]

ROOT = Path(__file__).parent
PINS = (ROOT / "constraints.txt").read_text().splitlines()
BACKENDS = ".[torchao,bitsandbytes,modelopt]"
WITH_TRANSFORMERS = ".[torchao,bitsandbytes,modelopt,accelerate]"
EVERYTHING = ".[torchao,bitsandbytes,modelopt,quanto,hqq,compressed-tensors,diffusers]"
OF_GPTQMODEL = ("gptq", "awq")
BENCHMARKS = ("audit", "fix", "launchers", "native", "packed", "shardable", "shardable_loading")
SWEPT = ("torchao", "bitsandbytes", "modelopt")
# torch, then each of SWEPT. The pinned stack is reports/baseline.json.
STACKS = {
    "oldest": ("2.11.0", "0.16.0", "0.49.0", "0.47.1"),
    "older": ("2.13.0", "0.17.0", "0.49.2", "0.48.1"),
    "torch-2.15": ("2.15.0", "0.18.0", "0.50.2", "0.49.0"),
    "torch-2.16": ("2.16.0", "0.18.0", "0.50.2", "0.49.0"),
}
TRAINERS_PINS = {
    "ours": (),
    "axolotl": ("transformers==5.16.1", "peft==0.20.0", "accelerate==1.13.0"),
    "llamafactory": ("transformers==5.6.0", "peft==0.18.1", "accelerate==1.11.0"),
}
TESTED = ("oldest", "torch-2.16")
# One recipe of each kind shows whether a release shards and saves at all.
KINDS = (
    *(f"bitsandbytes/{name}" for name in ("int8", "nf4", "nf4_bf16_storage")),
    *(f"torchao/{name}" for name in ("int8_weight_only", "nf4", "float8_all_gather")),
    *("modelopt/int4_awq", "modelopt/int4_compressed", "native/int8"),
)
# The rest is every check of the set-ups of which "which versions work?" is asked most.
SWEEP = (
    *(f"{kind}/*/base/w2/{check}" for kind in KINDS for check in ("forward", "state_dict")),
    "modelopt/int4_compressed/fsdp2/after/base/w2/backward",
    "bitsandbytes/nf4/fsdp2/before/base",
    "bitsandbytes/qlora/*/before/base",
    "bitsandbytes/qlora/*/before/shardable",
    "bitsandbytes/qlora/fsdp2/before/mixed_bf16",
    "bitsandbytes/qlora/fsdp2/before/accelerate+shardable",
    "bitsandbytes/qlora/fsdp2/before/accelerate/w2/state_dict",
    "torchao/int8_weight_only/fsdp2/before/shardable",
    "modelopt/int4_compressed/fsdp2/before/shardable",
)
# The tests that run ranks, and need no backend.
OF_THE_HARNESS = ("tests/test_checks.py", "tests/test_scenarios.py", "tests/test_evidence.py")


def install(session: nox.Session, target: str) -> None:
    """The pinned stack. With --no-venv, whatever is installed beside nox is used instead."""
    if session.venv_backend != "none":
        session.install("-c", "constraints.txt", "-e", target)


def python(session: nox.Session, *arguments: str | Path) -> None:
    session.run(sys.executable if session.venv_backend == "none" else "python", *arguments)


def program(session: nox.Session, *arguments: str | Path) -> None:
    python(session, "-m", "qfsdp_matrix", *arguments)


def run_on(session: nox.Session, revisions: Mapping[str, str], *arguments: str | Path) -> None:
    """`qfsdp-matrix run`, with these revisions of some packages taken from `bisect`'s cache."""
    chosen = [word for pair in revisions.items() for word in ("--with", *pair)]
    module = "qfsdp_matrix.releases" if chosen else "qfsdp_matrix"
    python(session, "-m", module, *chosen, "run", *arguments)


def keep(session: nox.Session, out: Path, file: Path) -> None:
    """The compact record of the run in `out`."""
    program(session, "report", out, "--format", "record", "--out", out)
    file.parent.mkdir(exist_ok=True)
    shutil.copy(out / "record.json", file)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, deno on the page's script, mypy, and the direction of imports."""
    install(session, ".[dev]")
    python(session, "-m", "ruff", "check")
    python(session, "-m", "ruff", "format", "--check")
    # The page joins its files into one script, and only then does every name have its definition.
    script = Path(session.create_tmp(), "page.js")
    files = sorted((ROOT / "qfsdp_matrix/report/page").glob("*.js"))
    browser = "const { document, history, scrollTo } = globalThis;\n"
    script.write_text(browser + "".join(file.read_text("utf-8") for file in files), "utf-8")
    python(session, "-m", "deno", "lint", "--quiet", "--rules-include=no-undef,eqeqeq", script)
    python(session, "-m", "mypy", "--num-workers", "2")
    python(session, "-c", "from importlinter.cli import lint_imports_command as main; main()")


@nox.session
def tests(session: nox.Session) -> None:
    """The harness's own tests."""
    install(session, ".[dev]")
    in_parallel = "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"
    python(session, "-m", "pytest", *in_parallel, *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The tests that CI has no time for."""
    install(session, ".[dev]")
    python(session, "-m", "pytest", "-m", "slow", *session.posargs)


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
    install(session, WITH_TRANSFORMERS)
    program(session, "run", *session.posargs, "--device", "cuda")


@nox.session
def gpu_smoke(session: nox.Session) -> None:
    """What is most worth a few minutes on a GPU. `-- --device cpu` rehearses it."""
    install(session, ".[torchao,bitsandbytes,modelopt,hqq,accelerate,pytest]")
    python(session, "tests/gpu_smoke.py", "--out", "qfsdp-results/gpu-smoke", *session.posargs)


@nox.session
def baseline(session: nox.Session) -> None:
    """Record reports/baseline.json again or, with `-- full`, reports/full.json."""
    install(session, EVERYTHING)
    if session.posargs[:1] != ["full"]:
        out = Path("qfsdp-results/baseline")
        program(session, "run", "--device", "cpu", "--no-code", "--out", out, *session.posargs)
        return keep(session, out, Path("reports/baseline.json"))
    out, arguments = Path("qfsdp-results/full"), ("--device", "cpu", "--profile", *session.posargs)
    backends = nox.project.load_toml()["project"]["entry-points"]["qfsdp_matrix.adapters"]
    first = (f"--backend={name}" for name in backends if name not in OF_GPTQMODEL)
    program(session, "run", *arguments, *first, "--out", out / "most")
    # Last, since peft imports it wherever it is installed, and it patches transformers.
    install(session, ".[gptq]")
    last = (f"--backend={name}" for name in OF_GPTQMODEL)
    program(session, "run", *arguments, *last, "--out", out / "gptq")
    program(session, "merge", out / "most", out / "gptq", "--out", out / "all")
    keep(session, out / "all", Path("reports/full.json"))


@nox.session
def code(session: nox.Session) -> None:
    """Write the scripts and snippets for reports/full.json, and fail if one disagrees with it."""
    install(session, EVERYTHING)
    python(session, "tests/recorded_code.py", *session.posargs)


@nox.session
def audit(session: nox.Session) -> None:
    """Audit a job for each case that can train, and fail on a false alarm or a missed fault."""
    install(session, WITH_TRANSFORMERS)
    python(session, "tests/audit/against_the_matrix.py", *session.posargs)


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in ("trl", "llamafactory")])
def trainers(session: nox.Session, name: str) -> None:
    """A real trainer's command under `fix`, in an environment of its own, against one process."""
    install(session, ".[accelerate]")
    python(session, "tests/fix/real_trainers.py", name, *session.posargs)


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in TRAINERS_PINS])
def pins(session: nox.Session, name: str) -> None:
    """All of `shardable`'s stories, on the releases that a trainer pins."""
    if session.venv_backend == "none":
        if name != "ours":
            session.skip("it needs its own environment: leave out --no-venv")
    else:
        kept = [pin for pin in PINS if pin.startswith(("torch==", "bitsandbytes=="))]
        constraints = () if TRAINERS_PINS[name] else ("-c", "constraints.txt")
        session.install(*constraints, ".[accelerate,pytest]", *kept, *TRAINERS_PINS[name])
    session.env["ALL_STORIES"] = "1"
    python(session, "-m", "pytest", "tests/shardable/test_shardable_stories.py", *session.posargs)


@nox.session
def examples(session: nox.Session) -> None:
    """Fine-tune SmolLM2 with `shardable`, from W4A16, through TRL and by hand."""
    install(session, ".[bitsandbytes,compressed-tensors,trl]")
    python(session, "examples/w4a16_lora.py")
    python(session, "examples/shardable_sft.py")
    python(session, "examples/shardable_lora.py")


@nox.session
def docs(session: nox.Session) -> None:
    """Write the tables of docs/findings.md from the notes and the recorded runs."""
    install(session, ".")
    runs = sorted(Path("reports").rglob("*.json"))
    python(session, "tests/known_faults.py", "docs/findings.md", *runs)


@nox.session
def report(session: nox.Session) -> None:
    """Render site/index.html from the given results, followed by the recorded runs."""
    install(session, ".")
    recorded = ["reports/full.json", *sorted(Path("reports/sweep").iterdir())]
    recorded += ["reports/gpu.json", "reports/avx512-bf16.json"]
    program(session, "report", *session.posargs, *map(str, recorded), "--out", "site")


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in BENCHMARKS])
def benchmark(session: nox.Session, name: str) -> None:
    """Ratios within one run. It fails on a missed target."""
    install(session, ".[torchao,bitsandbytes,modelopt,compressed-tensors]")
    python(session, f"benchmarks/{name}.py", *session.posargs)


@nox.session(venv_backend="uv|virtualenv")
@nox.parametrize("stack", [nox.param(name, id=name) for name in STACKS])
def sweep(session: nox.Session, stack: str) -> None:
    """SWEEP on each of STACKS, recorded under reports/sweep, and tests on the outermost two."""
    torch, *versions = STACKS[stack]
    if session.venv_backend != "none":
        pins = [pin for pin in PINS if pin.startswith(("transformers==", "peft==", "accelerate=="))]
        session.install(".[pytest]", "pip", f"torch=={torch}", *pins)
    elif metadata.version("torch").partition("+")[0] != torch:
        session.skip(f"it needs torch {torch}, and so its own environment: leave out --no-venv")
    out, revisions = Path("qfsdp-results", stack), dict(zip(SWEPT, versions, strict=True))
    run_on(session, revisions, *SWEEP, "--device=cpu", "--no-code", "--out", out, *session.posargs)
    keep(session, out, Path(f"reports/sweep/{stack}.json"))
    if stack in TESTED:
        python(session, "-m", "pytest", *OF_THE_HARNESS)
    if session.venv_backend != "none":
        shutil.rmtree(session.virtualenv.location)  # each takes about 6 GB


def commit_of(checkout: Path | None) -> str:
    """Empty for anything but a git checkout."""
    if not (checkout and (checkout / ".git").exists()):
        return ""
    command = ["git", "describe", "--always", "--abbrev=12", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()


@nox.session
def backtest(session: nox.Session) -> None:
    """Gate real commits against their parents, and run each adapter on the newest source."""
    install(session, EVERYTHING)
    if session.venv_backend != "none":
        session.install("requests", "torchprofile")  # which modelopt's source imports
    with session.chdir(session.invoked_from):
        python(session, ROOT / "tests/backtest.py", *session.posargs)


@nox.session
def gate(session: nox.Session) -> None:
    """Run two revisions of a backend here, and gate the head on the base."""
    parser = argparse.ArgumentParser(prog="nox -s gate --", allow_abbrev=False)
    parser.add_argument("backend", choices=distributions.BACKENDS)
    for revision in ("base", "head"):
        parser.add_argument(revision, help="a version, a git URL (with @REF) or a local checkout")
    parser.add_argument("--torch", help="the version of torch, if not the pinned one")
    parser.add_argument("--adapter", metavar="FILE.py:CLASS", help="the head's own adapter")
    parser.add_argument("--base-adapter", metavar="FILE.py:CLASS", help="the base's own")
    parser.add_argument("--waivers", help="as for `qfsdp-matrix gate`")
    parser.add_argument("--markdown", help="append the verdict to this file")
    parser.epilog = "Other arguments go to `qfsdp-matrix run`."
    args, selection = parser.parse_known_args(session.posargs)
    start, wanted, commits = session.invoked_from, {}, []
    for name in ("base", "head"):
        try:
            found = distributions.revision(args.backend, getattr(args, name), start)
        except UsageError as error:
            session.error(str(error))
        # A checkout goes on by its whole path, since nox has left the folder that it began in.
        wanted[name] = str(found.checkout or getattr(args, name))
        commits.append(commit_of(found.checkout) or getattr(args, name))

    if session.venv_backend != "none":
        torch = f"torch=={args.torch}" if args.torch else next(p for p in PINS if "torch==" in p)
        session.install(".", torch, "pip", "setuptools", "wheel")
    elif args.torch:
        session.error("--torch needs an environment of its own: leave out --no-venv")
    out = Path("qfsdp-results/gate")
    adapters = {"base": args.base_adapter, "head": args.adapter}
    for name, revision in wanted.items():
        selected = ["--backend", args.backend, "--out", out / name, *selection]
        if adapters[name]:
            selected += ["--adapter", Path(start, adapters[name])]
        run_on(session, {args.backend: revision}, *selected)
    files = {"--waivers": args.waivers, "--markdown": args.markdown}
    options = [f"{flag}={Path(start, file)}" for flag, file in files.items() if file]
    program(session, "gate", out / "base", out / "head", "--commits", *commits, *options)
