"""With this folder on PYTHONPATH, each rank of an unedited job uses FSDP on a CPU."""

import os
import runpy
from pathlib import Path

if "RANK" in os.environ:
    runpy.run_path(str(Path(__file__).parents[1] / "fsdp_on_cpu.py"))["install"]()
