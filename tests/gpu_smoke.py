"""What is most worth a few minutes on a GPU, most valuable first. It needs no network.

    python tests/gpu_smoke.py --out DIR [--device cpu] [--part K/N]

It exits 0 if all of our own code did as it should, whatever the libraries' cells say.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from product import PROGRAM, recorded
from qfsdp_cases.profiles import scenarios_of
from qfsdp_matrix.commands.arguments import _part as parse_part
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import RED
from qfsdp_matrix.runner.environment import choose_device

TESTS = Path(__file__).resolve().parent
LIBRARIES = ("bitsandbytes", "torchao", "modelopt")
QLORA = "bitsandbytes/qlora/fsdp2/before"
LONGEST_COMMAND = 3600  # seconds

# Run where this package cannot be imported. `config` is the printed script's.
LOAD_WHAT_WAS_SAVED = """
import sys
sys.modules["qfsdp_matrix"] = None
import peft, torch, transformers
{config}
name, device = sys.argv[1:]
def load(folder, **options):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.bfloat16, device_map=device, **options)
def logits(model):
    return model.train()(torch.arange(2, 6, device=device)[None]).logits.float()
base = load(name, quantization_config=config)
untrained, merged = logits(base), logits(load("merged"))
adapted = logits(peft.PeftModel.from_pretrained(base, "adapter"))
gap, learnt = (merged - adapted).norm(), (merged - untrained).norm()
assert gap < learnt / 2, f"merged is {{gap}} from the adapted model, {{learnt}} from the base"
"""


class Failed(Exception):
    """Our own code did not do as it should."""


@dataclass
class Step:
    name: str
    run: Callable[["Smoke"], str]
    """Returns what it saw."""
    log: str
    minutes: float
    """A guess at its time on one GPU, by which the parts are cut."""
    needs_a_gpu: bool = False
    outcome: str = "not reached"


class Smoke:
    def __init__(self, device, out, scratch):
        self.device, self.out, self.scratch = device, out, scratch
        self.log = None
        self._cells = {}

    def call(self, *command, folder=None, meanwhile=lambda: None, **variables):
        """The exit status. It runs outside the checkout, so the installed package is tested."""
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | variables
        deadline = time.monotonic() + LONGEST_COMMAND
        print("$", *command, file=self.log, flush=True)
        streams = {"stdout": self.log, "stderr": self.log}
        process = subprocess.Popen(
            command, cwd=folder or self.scratch, env=variables, start_new_session=True, **streams
        )
        try:
            while time.monotonic() < deadline:
                try:
                    return process.wait(5)
                except subprocess.TimeoutExpired:
                    meanwhile()
            raise Failed(f"it had not ended after {LONGEST_COMMAND} s")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()
            meanwhile()

    def keep_cells(self, folder):
        """Add a run's cells, finished or not, to results.json."""
        if not (folder / files.NAME).exists():
            return []
        results = files.load(folder)
        self._cells |= {cell.id: cell for cell in results.cells}
        run = results.run.model_copy(update={"plan": None, "planned": None})
        cells = list(self._cells.values())
        files.save(results.model_copy(update={"run": run, "cells": cells}), self.out / files.NAME)
        return results.cells


def our_faults(cells):
    """Red cells of the control and of `shardable`, less what the library does by itself."""
    known = {cell.id: cell.status for cell in recorded("baseline.json").cells}
    return [
        cell
        for cell in cells
        if cell.status == "harness_error"
        or (
            cell.status in RED
            and (cell.backend == "control" or cell.scenario == "shardable")
            and cell.stage != "reference"
            and cell.status != known.get(cell.id)
        )
    ]


def run_cells(smoke, patterns):
    folder = Path(tempfile.mkdtemp(dir=smoke.scratch))
    options = "--device", smoke.device, "--no-code", "--out", folder
    status = smoke.call(
        *PROGRAM, "run", *patterns, *options, meanwhile=partial(smoke.keep_cells, folder)
    )
    cells = smoke.keep_cells(folder)
    if faults := our_faults(cells):
        first = faults[0]
        raise Failed(f"{len(faults)} cells are our fault, such as {first.id}: {first.summary}")
    if status:
        raise Failed(f"the run ended with status {status}")
    if not any(cell.status != "untested" and cell.world_size == 2 for cell in cells):
        raise Failed("no cell ran on two ranks")
    return cells


def matrix(patterns, smoke):
    counts = Counter(cell.status for cell in run_cells(smoke, patterns))
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def qlora(smoke):
    cells = run_cells(smoke, [f"{QLORA}/base", f"{QLORA}/shardable"])
    forward = {cell.scenario: cell for cell in cells if cell.check == "forward"}
    if forward["shardable"].status != "pass":
        raise Failed(f"with shardable, the forward is {forward['shardable'].status}")
    unaided = " ".join((forward["base"].status, forward["base"].summary)).strip()
    return f"the forward passes with shardable. Without: {unaided}"


def printed_script(fsdp):
    command = [*PROGRAM, "recommend", "--for", "lora", "--fsdp", fsdp]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if not (found := re.search(r"```python\n(.*?)```", printed, re.DOTALL)):
        raise Failed("recommend printed no script")
    return found[1]


def script(fsdp, bf16, smoke):
    model, folder = smoke.scratch / "model", Path(tempfile.mkdtemp(dir=smoke.scratch))
    if not model.exists() and smoke.call(sys.executable, TESTS / "small_llama.py", model):
        raise Failed("the small model could not be made")
    on_a_cpu = smoke.device == "cpu"
    # At the printed rate, what so short a run learns would be lost in bfloat16's rounding.
    settings = f"learning_rate=5e-3, bf16={bf16}, use_cpu={on_a_cpu},"
    code, edits = re.subn(r"learning_rate=[\de.-]+,", settings, printed_script(fsdp))
    assert edits == 1
    (folder / "train.py").write_text(code)
    paths = [str(TESTS / "startup")] * on_a_cpu + [os.environ.get("PYTHONPATH")]
    job = (
        sys.executable,
        TESTS / "launch.py",
        "2",
        sys.executable,
        "train.py",
        model,
        model / "texts",
    )
    search_path = os.pathsep.join(filter(None, paths))
    if status := smoke.call(*PROGRAM, "audit", "--", *job, folder=folder, PYTHONPATH=search_path):
        raise Failed(f"audit ended with status {status}")
    config = re.search(r"^config = .*?^\)", code, re.DOTALL | re.MULTILINE)[0]
    loading = LOAD_WHAT_WAS_SAVED.format(config=config)
    (folder / "load.py").write_text(loading)
    if smoke.call(sys.executable, "load.py", model, smoke.device, folder=folder):
        raise Failed("what it saved does not load to the trained model")
    return "audit found no fault, and the adapter and the merged model load and agree"


def tests(file, smoke):
    pytest = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
    if status := smoke.call(*pytest, TESTS / file, RANKS_DEVICE=smoke.device):
        raise Failed(f"pytest ended with status {status}")
    return "every test passed"


def steps():
    backends = plugins.installed()

    def cases(library, gpu_only):
        recipes = backends[library].recipes.values()
        return [
            f"{library}/{recipe.name}/*/{scenario}/w2/*"
            for recipe in recipes
            if bool(recipe.cuda_capability) == gpu_only
            if scenarios_of("default", library, recipe)
            if not (recipe.fused_experts or recipe.embeddings)
            for scenario in (["base"] if recipe.trainable else ["base", "shardable"])
        ]

    found = [Step("QLoRA in bfloat16 storage under FSDP2", qlora, "cells", 1.5)]
    for fsdp in "fsdp2", "fsdp1":
        for bf16 in True, False:
            name = f"recommend's script, {fsdp}, bf16={bf16}"
            found.append(Step(name, partial(script, fsdp, bf16), "scripts", 1))
    for library, minutes in ("torchao", 3), ("modelopt", 8):  # modelopt builds its kernels
        run = partial(matrix, cases(library, gpu_only=True))
        found.append(Step(f"{library}'s GPU-only recipes", run, "cells", minutes, needs_a_gpu=True))
    for library in LIBRARIES:
        found.append(Step(library, partial(matrix, cases(library, gpu_only=False)), "cells", 7))
    for name, file, minutes in (
        ("shardable's tests on ranks", "shardable/test_shardable_on_ranks.py", 4),
        ("audit's tests on ranks", "audit/test_audit_on_ranks.py", 4),
        ("Trainer's jobs under fix", "shardable/test_shardable_stories.py", 2),
    ):
        found.append(Step(name, partial(tests, file), "tests", minutes))
    return found


def part_of(all_steps, part, parts):
    """A step is in the part in which the middle of its time falls."""
    total, elapsed, chosen = sum(step.minutes for step in all_steps), 0, []
    for step in all_steps:
        if int((elapsed + step.minutes / 2) / total * parts) == part - 1:
            chosen.append(step)
        elapsed += step.minutes
    return chosen


def run_steps(chosen, smoke):
    """Whether none failed. The summary is written before each, in case the time runs out."""

    def summarize():
        lines = (f"{step.name}: {step.outcome}\n" for step in chosen)
        (smoke.out / "summary.txt").write_text(f"Device: {smoke.device}\n{''.join(lines)}")

    for step in chosen:
        if step.needs_a_gpu and smoke.device == "cpu":
            step.outcome = "not reached, as it needs a GPU"
            continue
        summarize()
        started = time.monotonic()
        with open(smoke.out / f"{step.log}.log", "a") as smoke.log:
            try:
                step.outcome = f"passed: {step.run(smoke)}"
            except Exception as error:  # a later step may still be worth its time
                reason = error if isinstance(error, Failed) else repr(error)
                step.outcome = f"failed: {reason}. See {step.log}.log"
        step.outcome += f" ({time.monotonic() - started:.0f} s)"
        print(f"{step.name}: {step.outcome}", flush=True)
    summarize()
    return not any(step.outcome.startswith("failed") for step in chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="new, or empty")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--part", metavar="K/N", type=parse_part, default=(1, 1))
    options = parser.parse_args()
    if options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        parser.error(f"{options.out} is in use. Name a new or an empty folder")
    if not (chosen := part_of(steps(), *options.part)):
        parser.error("that part has no step. Ask for fewer parts")
    try:
        choose_device(options.device)
    except UsageError as error:
        parser.error(f"{error}. To rehearse, pass --device cpu")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        smoke = Smoke(options.device, options.out.resolve(), Path(scratch))
        return int(not run_steps(chosen, smoke))


if __name__ == "__main__":
    sys.exit(main())
