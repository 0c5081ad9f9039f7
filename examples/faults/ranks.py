"""Runs each demonstration on fresh CPU ranks. Nothing in this folder imports the harness."""

import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

Join = Callable[[], None]
"""Starts the process group. What a demonstration does before calling it is unsharded."""


def net(seed: int = 0) -> Any:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))


def batch(seed: int = 0) -> Tensor:
    return torch.randn(32, 128, generator=torch.Generator().manual_seed(seed))


def gap(actual: Tensor, expected: Tensor) -> str:
    return f"{float((actual.float() - expected.float()).norm() / expected.float().norm()):.2g}"


def fsdp2(model: Any, **options: Any) -> Any:
    options["mesh"] = options.get("mesh") or init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (model[0], model[2], model):
        fully_shard(unit, **options)
    return model


def fsdp1(model: Any, use_orig_params: bool = True, **options: Any) -> Any:
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(
        model, device_id=cpu, use_orig_params=use_orig_params, **options
    )


def _rank(show: Callable[[Join], str], rank: int, size: int, folder: str) -> None:
    os.chdir(folder)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115

    def join() -> None:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)

    text = show(join)
    if rank == 0:
        print(f"{show.__name__}: {text}", file=sys.__stdout__, flush=True)
    if dist.is_initialized():
        dist.barrier()


def main(demonstrations: dict[Callable[[Join], str], int]) -> None:
    """Each with its number of ranks. Names on the command line choose among them."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    for show, size in demonstrations.items():
        if show.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                ranks = [
                    fork.Process(target=_rank, args=(show, r, size, folder)) for r in range(size)
                ]
                for rank in ranks:
                    rank.start()
                for rank in ranks:
                    rank.join()
