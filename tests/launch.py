"""As torchrun on one machine, but on loopback only, and ranks may share a GPU.

    python tests/launch.py RANKS COMMAND...

It ends the other ranks when one fails, and exits with that one's status.
"""

import os
import subprocess
import sys
import time

import on_ranks
from qfsdp_matrix.runner.run_config import Rendezvous


def main(world, command):
    rendezvous = Rendezvous()
    shared = {
        "MASTER_ADDR": rendezvous.address[0],
        "MASTER_PORT": rendezvous.address[1],
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": world,
        "OMP_NUM_THREADS": 1,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    ranks = []
    try:
        for rank in range(world):
            own = shared | on_ranks.variables(rank) | {"RANK": rank, "LOCAL_RANK": rank}
            variables = os.environ | {name: str(value) for name, value in own.items()}
            ranks.append(subprocess.Popen(command, env=variables))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
        return next(filter(None, statuses), 0)
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
