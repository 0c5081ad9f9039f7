"""Runs cases across a torchrun job.

Each of torchrun's processes is an agent that outlives the cases. It starts hosts on rank 0's
request and relays their messages, so a case that crashes costs only its own ranks.
"""

import json
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from qfsdp_matrix.errors import RunStopped, UsageError
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.results.cells import Environment
from qfsdp_matrix.runner import addresses, environment
from qfsdp_matrix.runner.links import Link, LocalLink, RemoteLink, start_quiet_tracker
from qfsdp_matrix.runner.messages import HostSpec
from qfsdp_matrix.runner.run_config import visible_gpus

_PATIENCE = 300.0


@dataclass(frozen=True)
class TorchrunJob:
    rank: int
    size: int
    local_rank: int
    node: int

    def store(self) -> Any:
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=_PATIENCE)))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"qfsdp-matrix/{attempt}", store)

    def localize(self, spec: HostSpec, address: str) -> HostSpec:
        """The spec with this agent's own GPU, and the interface that has its address."""
        spec = replace(spec, variables=addresses.gloo_interface(address) | spec.variables)
        if spec.device != "cuda":
            return spec
        gpu = visible_gpus()[self.local_rank]
        return replace(spec, variables=spec.variables | {"CUDA_VISIBLE_DEVICES": gpu})


def torchrun_job() -> TorchrunJob | None:
    if not dist.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        return None
    return TorchrunJob(
        *(int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK"))
    )


def stack(matrix: Matrix, device: str) -> Environment:
    """All that must be the same on every node."""
    described = environment.describe(environment.choose_device(device), matrix.distributions())
    facts = {"cpu": None, "selection": matrix.digest, "files": json.dumps(matrix.file_digests())}
    if described.device == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > len(visible_gpus()):
            raise UsageError("--nproc-per-node is more than this node's GPUs")
        facts["cpu_features"] = []  # type: ignore[assignment]
    return Environment.model_validate(described.model_dump() | facts)


class Cluster:
    """Rank 0's view of the job."""

    def __init__(self, job: TorchrunJob) -> None:
        self._job, self.size, self.nodes = job, job.size, 1
        self._store = job.store()
        self._agents: dict[int, Connection] = {}
        self.hosts = {socket.gethostname()}
        self.address = addresses.toward(os.environ["MASTER_ADDR"])

    def gather(self, ours: Environment, scratch: Path) -> None:
        """Meet every agent, and refuse the job if they differ."""
        arrivals = [f"arrived/{rank}" for rank in range(1, self.size)]
        # Unlike accept(), this wait has a deadline.
        try:
            self._store.wait(arrivals)
        except dist.DistStoreError:
            raise UsageError(f"some nodes did not start within {_PATIENCE:g} s") from None
        seen_as = [self._store.get(arrival).decode() for arrival in arrivals]
        self.address = addresses.reachable(self.address, seen_as)
        key = secrets.token_bytes(32)
        with Listener((self.address, 0), backlog=self.size, authkey=key) as listener:
            invitation = {"address": listener.address, "key": key.hex(), "scratch": str(scratch)}
            self._store.set("invitation", json.dumps(invitation))
            problems = []
            for _ in range(1, self.size):
                agent = listener.accept()
                job, theirs, sees_scratch, host = agent.recv()
                self.hosts.add(host)
                self._agents[job.rank] = agent
                self.nodes = max(self.nodes, job.node + 1)
                if changes := ours.differences(theirs):
                    problems.append(f"rank {job.rank} has another stack ({'; '.join(changes)})")
                if not sees_scratch:
                    problems.append(
                        f"rank {job.rank} cannot see --out, which holds the checkpoints"
                    )
        if problems:
            refusal = UsageError("the nodes differ: " + "; ".join(sorted(problems)))
            self._tell(refusal)
            raise refusal

    def connect(self, spec: HostSpec) -> Sequence[Link]:
        links: list[Link] = []
        for rank, agent in sorted(self._agents.items()):
            key = secrets.token_bytes(32)
            try:
                agent.send((spec, key))
                if not agent.poll(_PATIENCE):
                    raise EOFError
                links.append(RemoteLink(Client(agent.recv(), authkey=key), rank))
            except (EOFError, OSError):
                raise RunStopped(f"the job's rank {rank} was lost") from None
        return [LocalLink(self._job.localize(spec, self.address)), *links]

    def close(self) -> None:
        self._tell(None)
        for agent in self._agents.values():
            agent.close()

    def _tell(self, message: object) -> None:
        for agent in self._agents.values():
            with suppress(OSError):
                agent.send(message)


def serve(job: TorchrunJob, ours: Environment) -> int:
    """An agent's whole life. It returns the exit code."""
    start_quiet_tracker()
    store = job.store()
    store.set(f"arrived/{job.rank}", socket.gethostbyname(os.environ["MASTER_ADDR"]))
    try:
        invitation = json.loads(store.get("invitation"))
    except dist.DistError:
        raise UsageError("rank 0 did not start the run; see its output") from None
    address = tuple(invitation["address"])
    leader = Client(address, authkey=bytes.fromhex(invitation["key"]))
    leader.send((job, ours, Path(invitation["scratch"]).is_dir(), socket.gethostname()))
    here = addresses.toward(address[0])
    hosts: dict[Connection, LocalLink] = {}
    try:
        while True:
            ready = wait([leader, *hosts, *(host.connection for host in hosts.values())])
            for remote, host in list(hosts.items()):
                if not _relay(ready, remote, host.connection):
                    remote.close()
                    hosts.pop(remote).close()
            if leader in ready:
                request = leader.recv()
                if isinstance(request, UsageError):
                    raise request
                if request is None:
                    return 0
                spec, key = request
                with Listener((here, 0), authkey=key) as listener:
                    leader.send(listener.address)
                    remote = listener.accept()
                hosts[remote] = LocalLink(job.localize(spec, here))
    except (EOFError, ConnectionError):
        raise RunStopped("the job's rank 0 was lost") from None
    finally:
        for host in hosts.values():
            host.close()


def _relay(ready: list[Any], one: Connection, other: Connection) -> bool:
    """Pass on what either end has sent. False once an end has closed."""
    try:
        for source, target in ((one, other), (other, one)):
            if source in ready:
                target.send_bytes(source.recv_bytes())
    except (EOFError, OSError):
        return False
    return True
