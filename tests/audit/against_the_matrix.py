"""Audits a short job for each case that can train, and holds the verdicts against the matrix.

    python tests/audit/against_the_matrix.py [PATTERN ...]

The cases are those of the default profile in reports/full.json, and EXTRA. It fails on an alarm or
an "unknown" where every cell passes, and on a wrong cell that is neither caught nor in UNSEEN.
"""

import contextlib
import datetime
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qfsdp_matrix.audit import verdicts
from qfsdp_matrix.audit.files import read_ranks
from qfsdp_matrix.results import files, ids

BACKENDS = ("modelopt", "torchao", "bitsandbytes", "native", "control")
EXTRA = (
    "bitsandbytes/nf4/fsdp2/before/accelerate/w2",
    "bitsandbytes/qlora/fsdp1/before/mixed_fp16/w2",
    "bitsandbytes/qlora/fsdp2/before/mixed_fp16/w2",
    "bitsandbytes/qlora/fsdp2/before/cuda_copies/w2",
    "bitsandbytes/qlora/fsdp2/before/cuda_copies+shardable/w2",
)
# A wrong cell's cause, and the check of the audit that must fail for it.
CAUGHT_BY = {
    "the state dict lacks entries": "saved",
    "the ranks disagree on a shared input": "ranks_agree",
    "a weight is not sharded": "sharded",
    "the output differs from the reference": "intact",
    "other parameters are trainable": "learns",
}
# These take a reference, or a checkpoint that is loaded. docs/audit.md lists them.
UNSEEN = {
    "the model is not quantized",
    "the state dict holds other values",
    "the state dict holds another kind of tensor",
    "the checkpoint does not restore the model",
    "the resumed run goes another way",
}
# Sound cases in which a check is rightly `unknown`.
CANNOT_TELL = (
    ("modelopt/*/base", "ranks_agree"),  # each rank's calibrator keeps statistics of its own
    ("native/*/fsdp1", "computes"),  # hooks unpack the weight, and the copy has none
)


def _rank(case, adapter, rank, folder):
    import torch
    import torch.distributed as dist

    from qfsdp_cases.kit import building
    from qfsdp_cases.kit.checks import resume
    from qfsdp_cases.trials import KitTrial
    from qfsdp_matrix import audit
    from qfsdp_matrix.suite import Job

    audit.watch(folder)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank
    )
    recipe = next(recipe for recipe in adapter.recipes if recipe.name == case.recipe)
    job = Job(case, 2, 0, 0, None, folder, folder)
    setup = KitTrial(job, rank, adapter, recipe, torch.device("cpu"), lambda *_: None)._setup
    subject = building.sharded(setup)
    everything = list(subject.model.parameters())
    parameters = [p for p in everything if p.requires_grad] or everything
    optimizer = subject.driver.optimizer(setup.optimizer("AdamW"), parameters, lr=3e-3)
    for step in range(3):
        resume.step(setup, subject, optimizer, step)
    if case.fsdp == "fsdp2":
        with contextlib.suppress(Exception):  # which is loud
            subject.model.state_dict()
    dist.barrier()


def _run_backend(backend, folder, case_ids):
    """In a process of its own, since importing one backend can change another's results."""
    import torch
    import torch._dynamo

    import qfsdp_cases.trials  # noqa: F401

    torch.set_num_threads(1)
    adapter = getattr(importlib.import_module(f"qfsdp_adapters.{backend}"), backend.title())()
    adapter.preload("cpu")
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    for case_id in case_ids:
        place = _place(folder, case_id)
        place.mkdir()
        case = ids.parse(f"{case_id}/forward")[0]
        ranks = [fork.Process(target=_rank, args=(case, adapter, r, place)) for r in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


def _place(folder, case_id):
    return Path(folder, case_id.replace("/", "-"))


def _cases(patterns):
    cells = defaultdict(dict)
    for cell in files.load(Path(__file__).parents[2] / "reports/full.json").cells:
        default = cell.backend in BACKENDS and cell.scenario in ("base", "shardable")
        if (default or cell.case.id in EXTRA) and any(ids.matches(p, cell.id) for p in patterns):
            cells[cell.case.id][cell.check] = cell
    return {case_id: own for case_id, own in cells.items() if _can_train(own)}


def _can_train(cells):
    """Or it fails to with no error, as when it is frozen."""
    return cells["optimizer"].status in ("pass", "wrong") or cells["backward"].status == "wrong"


def _judge(cells, checks):
    """Gives what kind of case it is, and what is amiss."""
    failed = {name for name, check in checks.items() if check["status"] == "fail"}
    unknown = {name for name, check in checks.items() if check["status"] in ("unknown", "warn")}
    if cells["forward"].fsdp == "fsdp1":
        unknown.discard("saved")
    if cells["forward"].case.order != "before":
        unknown.discard("computes")
    unknown -= {name for pattern, name in CANNOT_TELL if ids.matches(pattern, cells["forward"].id)}
    causes = {cell.cause for cell in cells.values() if cell.status == "wrong"}
    if all(cell.status == "pass" for cell in cells.values()):
        return "sound", sorted(failed | unknown)
    if not causes:
        return f"loud only, {'alarm' if failed else 'no alarm'}", sorted(unknown)
    missed = [f"missed: {c}" for c in causes if c in CAUGHT_BY and CAUGHT_BY[c] not in failed]
    missed += [f"not listed: {c}" for c in causes - CAUGHT_BY.keys() - UNSEEN if not failed]
    return f"wrong, {'caught' if failed else 'unseen'}", missed


def main(patterns):
    cases, counts, amiss = _cases(patterns), Counter(), 0
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:

        def run(backend):
            if chosen := [i for i in cases if i.startswith(f"{backend}/")]:
                command = [sys.executable, __file__, "--ranks", backend, folder, json.dumps(chosen)]
                return subprocess.run(command, env=environment, capture_output=True, text=True)

        logs = "".join(done.stderr for done in pool.map(run, BACKENDS) if done)
        for case_id, cells in cases.items():
            checks = verdicts.judge(read_ranks(_place(folder, case_id)))["checks"]
            kind, problems = _judge(cells, checks)
            counts[kind] += 1
            amiss += bool(problems)
            said = {n: c["reason"] for n, c in checks.items() if c["status"] not in ("pass", "n/a")}
            if problems or kind != "sound":
                print(f"{'AMISS ' * bool(problems)}{case_id}: {kind} {problems or ''} {said}")
    print(*(f"{count} {kind}" for kind, count in sorted(counts.items())), sep="\n")
    if amiss:
        sys.exit(f"{logs[-3000:]}\n{amiss} cases are amiss")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--ranks"]:
        _run_backend(sys.argv[2], sys.argv[3], json.loads(sys.argv[4]))
    else:
        main(sys.argv[1:] or ["*"])
