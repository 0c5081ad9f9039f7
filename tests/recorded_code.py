"""Writes a run's code afresh and runs it: every finding's script, each kind of script on a cell
that passes, and every snippet. It exits 1 if one disagrees with its cell, or if a finding that
shows in plain torch has no short script.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import islice
from pathlib import Path

from qfsdp_cases.stacks.accelerate_scenario import framework
from qfsdp_matrix import locators
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.commands.generated_code import add_code
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import RED
from qfsdp_matrix.results.signatures import normalize

FORKED, SCRIPTS_IN_A_JOB = "forked_scripts.py", 30
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def _python(backend, folder, *arguments):
    """Where this package cannot be imported, unless it is the backend's library.

    -S hides an editable install. The others keep their paths, or they would compile again.
    """
    installed = [entry for entry in sys.path if entry.endswith("-packages")]
    programs = [sysconfig.get_path("scripts"), os.environ["PATH"]]
    places = {"PYTHONPATH": os.pathsep.join(installed), "PATH": os.pathsep.join(programs)}
    return subprocess.run(
        [sys.executable, *([] if backend == "native" else ["-S"]), *arguments],
        cwd=folder,
        env=os.environ | places | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def run_script(text, cell_id):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(text)
        return _python(cell_id.partition("/")[0], folder, "script.py")


def run_scripts(backend, texts):
    """As `run_script` for each, but with one import of torch and the library for all."""
    modules = locators.load(plugins.installed()[backend].locator).modules[:1]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.py") for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        done = _python(backend, folder, Path(__file__).with_name(FORKED), folder, *modules)
        assert done.returncode == 0, done.stdout
        for path in paths:
            status = int(path.with_suffix(".status").read_text())
            log = path.with_suffix(".log").read_text(errors="replace")
            yield subprocess.CompletedProcess(path, status, log)


def hides_this_package():
    done = run_script("import qfsdp_matrix", "control/float/op/to")
    return "ModuleNotFoundError" in done.stdout


def disagreement(cell, done):
    """Empty if the script ends as the cell did, and for the same reason."""
    if cell.status == "pass":
        agrees = done.returncode == 0
    else:
        # A short script's model is of another class.
        message, stdout = (re.sub(r"for FSDP\w+", "for", t) for t in (cell.message, done.stdout))
        sign = {
            "wrong": f"actual: AssertionError: {message.partition(': ')[0]}",
            "error": normalize(message.partition(": ")[2] or message, 50),
            "crash": "SIG",
            "hang": "Timeout (",
        }[cell.status]
        said = "\n".join(normalize(line, 2000) for line in stdout.splitlines())
        if cell.metrics.get("missing"):  # the script meets only the first thing that is missing
            sign = "\nactual: "
        agrees = done.returncode == 1 and (sign in said or sign in stdout)
    ending = done.stdout[-1500:]
    return (
        "" if agrees else f"{cell.status}: {cell.message[:200]}\nexit {done.returncode}: {ending}"
    )


def snippet_problems(backend, snippets):
    """By case. They run in a process of their own, since a library's import can change torch.

    `backend` is a name, or an adapter's locator.
    """
    done = subprocess.run(
        [sys.executable, "-c", "import recorded_code; recorded_code.serve()"],
        input=json.dumps([backend, snippets]),
        env=os.environ | QUIET | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def serve():
    import torch._dynamo  # noqa: F401  (FSDP imports it on first use, once in every rank)

    import pasting

    backend, snippets = json.load(sys.stdin)
    adapter = locators.load(backend if ":" in backend else plugins.installed()[backend].locator)()
    adapter.preload("cpu")
    cases = {name: ids.parse(f"{name}/forward")[0] for name in snippets}
    if any(framework(case.scenarios) for case in cases.values()):
        import transformers.models.llama.modeling_llama  # noqa: F401

        import qfsdp_cases.stacks.trainer  # noqa: F401
    print(
        json.dumps({name: pasting.problem(cases[name], adapter, snippets[name]) for name in cases})
    )


def in_plain_torch(results):
    """The simplest cell of each red finding that needs no other package than its library."""
    for cell in (finding.example for finding in findings(results)):
        needs_more = {"accelerate", "trainer", "diffusers", "shardable"} & {*cell.case.scenarios}
        if cell.status in RED and not needs_more:
            yield cell


def scripts(results, matrix):
    """Each with the cell that it must agree with.

    A script that always failed would agree with every red cell. So each kind is also written for
    the nearest cell that passes.
    """

    def asked_of(cell):
        claims = results.run.recipes[f"{cell.backend}/{cell.recipe}"]
        return cell.check, cell.scenario, claims.quantizes, claims.saves_memory

    passing, versions = defaultdict(list), matrix.check_versions()
    for cell in results.cells:
        is_current = results.run.checks.get(cell.check) == versions.get(cell.check)
        if cell.status == "pass" and is_current:
            passing[asked_of(cell)].append(cell)
    kinds = {}
    for cell in in_plain_torch(results):
        yield cell, matrix.script(cell.case, cell.check, cell)
        is_wrong = cell.status == "wrong"
        how = (cell.message.partition(": ")[0], cell.scenario) if is_wrong else cell.stage
        kinds.setdefault((cell.check, how), cell)
    for red in kinds.values():
        others = sorted(passing[asked_of(red)], key=partial(_differences, red))
        written = ((cell, matrix.script(cell.case, cell.check, red)) for cell in others)
        yield from islice((pair for pair in written if pair[1]), 1)


def _differences(one, other):
    return [getattr(one, axis) != getattr(other, axis) for axis in ("fsdp", "order", "backend")]


def _stamped(name, code):
    """So that --resume runs code again if it has changed."""
    return f"{name}#{zlib.crc32(code.encode()):x}"


def _jobs(results, matrix, wanted):
    """Each returns some stamped names, with what is wrong with each."""

    def some_scripts(backend, own):
        runs = zip(own, run_scripts(backend, [text for _, text in own]), strict=True)
        return {_stamped(cell.id, text): disagreement(cell, done) for (cell, text), done in runs}

    def snippets(backend, own):
        return {_stamped(c, own[c]): said for c, said in snippet_problems(backend, own).items()}

    by_backend = defaultdict(list)
    for cell, text in scripts(results, matrix):
        if text is None:
            yield partial(dict, {cell.id: "it has no short script"})
        elif wanted(_stamped(cell.id, text)):
            by_backend[cell.backend].append((cell, text))
    for backend, own in by_backend.items():
        for start in range(0, len(own), SCRIPTS_IN_A_JOB):
            yield partial(some_scripts, backend, own[start : start + SCRIPTS_IN_A_JOB])
    groups = defaultdict(dict)
    simplest_last = sorted(results.snippets, key=lambda case: "/base/" in case)
    written = {matrix.snippet(ids.parse(f"{case}/forward")[0]): case for case in simplest_last}
    for code, case in written.items():
        if wanted(_stamped(case, code)):
            groups[case.partition("/")[0], "accelerate" in case or "trainer" in case][case] = code
    for (backend, _), own in groups.items():
        if backend in ("gptq", "awq") and not importlib.util.find_spec("gptqmodel"):
            print(f"not run, since gptqmodel is not installed: {', '.join(own)}")
            continue
        yield partial(snippets, backend, own)


def main():
    parser = argparse.ArgumentParser("nox -s code --", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("reports/full.json"))
    parser.add_argument("--write", action="store_true", help="store the code, and run none")
    parser.add_argument("--split", metavar="K/N", default="1/1")
    parser.add_argument("--resume", action="store_true", help="skip what has agreed")
    parser.add_argument("--out", type=Path, default=Path("qfsdp-results/code"))
    args = parser.parse_args()
    results = files.load(args.results)
    matrix = Matrix(Selection(profile="full", seed=results.run.seed))
    if args.write:
        results.scripts, results.snippets = {}, {}
        if problems := add_code(results, matrix):
            sys.exit("\n".join(problems))
        files.save_record(results, args.results)
        return 0
    part, parts = map(int, args.split.split("/"))
    args.out.mkdir(parents=True, exist_ok=True)
    journal = args.out / f"agreed-{part}-of-{parts}.txt"
    agreed = journal.read_text().split() if args.resume and journal.exists() else []

    def wanted(name):
        return name not in agreed and zlib.crc32(name.encode()) % parts == part - 1

    failed, earlier = 0, len(agreed)
    if not hides_this_package():
        parser.error("the scripts could import this package: install it with pip's -e")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = list(_jobs(results, matrix, wanted))
        for future in as_completed(map(pool.submit, jobs)):
            for name, problem in future.result().items():
                print(f"DISAGREES {name}\n{problem}\n" if problem else f"agrees {name}", flush=True)
                agreed += [name] * (not problem)
                failed += bool(problem)
            journal.write_text("\n".join(agreed))
    print(f"Of those run now, {len(agreed) - earlier} agree, and {failed} do not")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
