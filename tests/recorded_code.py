"""Writes a run's code afresh and runs it: every finding's script, a passing cell's for each check
and each scenario, and every snippet. It exits 1 if one disagrees with its cell.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from qfsdp_cases.repro.scripts import COMPARED
from qfsdp_cases.stacks.accelerate_scenario import framework
from qfsdp_matrix.analysis.findings import findings
from qfsdp_matrix.commands.generated_code import add_code
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import files, ids
from qfsdp_matrix.results.cells import RED
from qfsdp_matrix.results.signatures import normalize

QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def run_script(text, cell_id):
    """Where this package cannot be imported, unless the cell is about its libraries.

    -S hides an editable install. The others keep their paths, or they would compile again.
    """
    installed = [entry for entry in sys.path if entry.endswith("-packages")]
    programs = [sysconfig.get_path("scripts"), os.environ["PATH"]]
    places = {"PYTHONPATH": os.pathsep.join(installed), "PATH": os.pathsep.join(programs)}
    case = ids.parse(cell_id)[0]
    ours = case.backend == "native" or "shardable" in case.scenarios
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(text)
        return subprocess.run(
            [sys.executable, *["-S"] * (not ours), "script.py"],
            cwd=folder,
            env=os.environ | places | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )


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
            "wrong": message.partition(": ")[0],
            "error": normalize(message.partition(": ")[2] or message, 50),
            "crash": "SIG",
            "hang": "Timeout (",
        }[cell.status]
        said = "\n".join(normalize(line, 2000) for line in stdout.splitlines())
        agrees = done.returncode == 1 and (sign in said or sign in stdout)
    ending = done.stdout[-1500:]
    return (
        "" if agrees else f"{cell.status}: {cell.message[:200]}\nexit {done.returncode}: {ending}"
    )


def snippet_problems(backend, snippets):
    """By case. They run in a process of their own, since a library's import can change torch."""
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
    from qfsdp_matrix import locators
    from qfsdp_matrix.planning import plugins

    backend, snippets = json.load(sys.stdin)
    adapter = locators.load(plugins.installed()[backend].locator)()
    adapter.preload("cpu")
    cases = {name: ids.parse(f"{name}/forward")[0] for name in snippets}
    if any(framework(case.scenarios) for case in cases.values()):
        import transformers.models.llama.modeling_llama  # noqa: F401

        import qfsdp_cases.stacks.trainer  # noqa: F401
    print(
        json.dumps({name: pasting.problem(cases[name], adapter, snippets[name]) for name in cases})
    )


def passing_sample(results):
    """A passing cell of each check, op and scenario, and of each short script of each backend."""
    sample = {}
    for cell in sorted(results.cells, key=lambda cell: cell.backend == "control"):
        if cell.status == "pass":
            is_short = cell.scenario == "base" and cell.check in COMPARED
            for kind in (cell.check, cell.scenario, is_short and (cell.backend, cell.check)):
                sample.setdefault(kind, cell)
    return list({cell.id: cell for cell in sample.values()}.values())


def _scripts(results, matrix, passes):
    red = [f.scripted(results) for f in findings(results) if f.example.status in RED]
    green = [cell for cell in results.cells if cell.status == "pass"]
    more = random.Random(0).sample(green, min(passes, len(green)))
    for cell in (*red, *passing_sample(results), *more):
        yield cell, matrix.script(cell.case, cell.check, cell)


def _stamped(name, code):
    """So that --resume runs code again if it has changed."""
    return f"{name}#{zlib.crc32(code.encode()):x}"


def _jobs(results, matrix, passes, wanted):
    """Each returns some stamped names, with what is wrong with each."""

    def script(cell, text):
        return {_stamped(cell.id, text): disagreement(cell, run_script(text, cell.id))}

    def snippets(backend, own):
        return {_stamped(c, own[c]): said for c, said in snippet_problems(backend, own).items()}

    scripts = _scripts(results, matrix, passes)
    for cell, text in sorted(scripts, key=lambda pair: pair[0].status != "hang"):
        if wanted(_stamped(cell.id, text)):
            yield partial(script, cell, text)
    groups = defaultdict(dict)
    simplest_last = sorted(results.snippets, key=lambda case: "/base/" in case)
    written = {matrix.snippet(ids.parse(f"{case}/forward")[0]): case for case in simplest_last}
    for code, case in written.items():
        if wanted(_stamped(case, code)):
            groups[case.partition("/")[0], "accelerate" in case or "trainer" in case][case] = code
    for (backend, _), own in groups.items():
        yield partial(snippets, backend, own)


def main():
    parser = argparse.ArgumentParser("nox -s code --", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("reports/full.json"))
    parser.add_argument("--passes", type=int, default=0, help="more passing cells, at random")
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
        jobs = list(_jobs(results, matrix, args.passes, wanted))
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
