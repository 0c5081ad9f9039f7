"""Runs scripts, each in a fork of one process that has imported torch and their library.

Imports are most of a script's time. Usage: forked_scripts.py FOLDER [MODULE...]. Beside each
`N.py` in the folder, it leaves `N.log` and `N.status`.
"""

import importlib
import multiprocessing
import os
import runpy
import sys
from pathlib import Path


def run(script):
    with script.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    folder, *libraries = sys.argv[1:]
    for module in ("torch._dynamo", "torch.distributed.fsdp", *libraries):
        importlib.import_module(module)
    sys.stdout.flush()
    for script in Path(folder).glob("*.py"):
        process = multiprocessing.get_context("fork").Process(target=run, args=(script,))
        process.start()
        process.join()
        script.with_suffix(".status").write_text(str(process.exitcode))
