"""Where ranks run: the device, the launcher, the rendezvous and the GPUs."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from qfsdp_matrix.runner.links import Link, LocalLink
from qfsdp_matrix.runner.messages import HOST_VARIABLES, LOOPBACK_VARIABLES, HostSpec

LOOPBACK = "127.0.0.1"
MAX_CPU_RANKS = 64


class Rendezvous:
    """One store for the whole run. Each process group has its own prefix in it."""

    def __init__(self, address: str = LOOPBACK) -> None:
        # Given no socket, TCPStore would listen on every interface.
        listener = socket.create_server((address, 0), backlog=1024)
        self.address: tuple[str, int] = listener.getsockname()
        self._store = dist.TCPStore(
            self.address[0],
            self.address[1],
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


@dataclass(frozen=True)
class RunConfig:
    hosts: HostSpec
    """What all of the run's hosts have in common."""
    timeout: float
    seed: int
    rendezvous: Rendezvous
    max_ranks: int
    connect: Callable[[HostSpec], Sequence[Link]] = lambda spec: [LocalLink(spec)]

    def host_spec(self, locator: str, gpus: Sequence[str], modules: tuple[str, ...]) -> HostSpec:
        variables = HOST_VARIABLES | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        if self.rendezvous.address[0].startswith("127."):
            variables |= LOOPBACK_VARIABLES
        if self.hosts.share_gpu:
            variables |= {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
        return replace(self.hosts, locator=locator, variables=variables, modules=modules)


def visible_gpus() -> list[str]:
    """This process's GPUs, as a child's CUDA_VISIBLE_DEVICES must name them."""
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def deal_gpus(gpus: Sequence[str], jobs: int, launches: Sequence[int]) -> list[list[str]]:
    """Disjoint sets of GPUs, one for each worker, each enough for any launch that can run."""
    need = max((ranks for ranks in launches if ranks <= len(gpus)), default=1)
    workers = max(1, min(jobs, len(gpus) // need))
    return [list(gpus[i * need : (i + 1) * need]) for i in range(workers)]
