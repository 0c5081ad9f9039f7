"""Imported only by the fork server from which a run's CPU hosts start.

It loads torch and the suite once for all of them. No backend is ever imported here.
"""

import gc
import os
import signal
from contextlib import suppress
from pathlib import Path

from qfsdp_matrix.runner import lifetime
from qfsdp_matrix.runner.messages import HOST_VARIABLES, LOOPBACK_VARIABLES

lifetime.collect_rarely()
lifetime.detach(Path(os.devnull), signal.SIGKILL)
_environment = os.environ | HOST_VARIABLES | {"CUDA_VISIBLE_DEVICES": ""}
os.environ.update(_environment | LOOPBACK_VARIABLES)

with suppress(Exception):  # each host then meets the failure itself, and reports it
    import torch

    torch.set_num_threads(1)
    from qfsdp_matrix.runner import rank

    gc.freeze()  # or the memory check would search all that was imported
    rank.warm_up()

for _name in LOOPBACK_VARIABLES:  # a run on several nodes uses another interface
    del os.environ[_name]
os.environ.update(_environment)
gc.freeze()
