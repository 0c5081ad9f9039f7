"""The native tensor's bytes and forward time at LLM-sized layers, against bf16 and torchao.

    python benchmarks/native.py [--rounds N] [--hidden N] [--intermediate N]

Prints ratios measured within this run, and exits 1 if one misses its target. A time is the CPU
time of the process (the mean over ranks), the least of several rounds that take the contenders in
turn, so other load on the machine matters little. Needs torchao.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torchao
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import Int8WeightOnlyConfig

from qfsdp_matrix.native import quantize_

WORLD_SIZE = 2
BATCHES = (1, 512)
BYTES_TARGET = 0.52
TIME_TARGET = 1.0

RECIPES: dict[str, Callable[[nn.Module], object]] = {
    "bf16": lambda model: None,
    "torchao int8_weight_only": lambda model: torchao.quantize_(model, Int8WeightOnlyConfig()),
    "torchao int8_training": lambda model: torchao.quantize_(
        model, int8_weight_only_quantized_training()
    ),
    "int8": partial(quantize_, kind="int8"),
    "fp8": partial(quantize_, kind="fp8"),
    "int8 training": partial(quantize_, kind="int8", training=True),
    "fp8 training": partial(quantize_, kind="fp8", training=True),
}
FROZEN = ("int8", "fp8")
TRAINING = ("int8 training", "fp8 training")


class Row(NamedTuple):
    what: str
    recipe: str
    value: float
    rival: str
    rival_value: float
    target: float | None

    @property
    def missed(self) -> bool:
        return self.target is not None and self.value > self.target * self.rival_value

    def __str__(self) -> str:
        verdict = "" if self.target is None else f"<= {self.target:.2f}  "
        verdict += "no target" if self.target is None else "MISSED" if self.missed else "met"
        return (
            f"{self.what:<34}{self.recipe:<14}{self.value:8.1f}  {self.rival:<25}"
            f"{self.rival_value:8.1f}  ratio {self.value / self.rival_value:.3f}  {verdict}"
        )


def build(names: tuple[str, ...], options: argparse.Namespace) -> dict[str, nn.Module]:
    """The up and down projections of one MLP, in each recipe."""
    torch.manual_seed(0)
    linear = partial(nn.Linear, bias=False, dtype=torch.bfloat16)
    sizes = options.hidden, options.intermediate
    floats = nn.Sequential(linear(*sizes), linear(*reversed(sizes)))
    models: dict[str, nn.Module] = {name: copy.deepcopy(floats) for name in names}
    for name, model in models.items():
        RECIPES[name](model)
    return models


@torch.no_grad()
def forward_ms(
    models: dict[str, nn.Module], batch: int, options: argparse.Namespace
) -> dict[str, float]:
    x = torch.randn(batch, options.hidden, dtype=torch.bfloat16)
    outputs = {name: model(x).float() for name, model in models.items()}  # also the warm-up
    for name, output in outputs.items():
        if not (output - outputs["bf16"]).norm() < 0.1 * outputs["bf16"].norm():
            raise SystemExit(f"{name} gives a wrong output, so its time would mean nothing.")
    times = torch.zeros(options.rounds, len(models))
    for row in times:
        for column, model in enumerate(models.values()):
            start = time.process_time()
            model(x)
            row[column] = 1000 * (time.process_time() - start)
    if dist.is_initialized():
        dist.all_reduce(times)
        times /= dist.get_world_size()
    return dict(zip(models, times.amin(0).tolist(), strict=True))


def storage_bytes(tensor: Any) -> int:
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.untyped_storage().nbytes() if isinstance(tensor, Tensor) else 0
    return sum(storage_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


@torch.no_grad()
def gathered_bytes(model: nn.Module, options: argparse.Namespace) -> int:
    """The size of what the all-gathers of one forward deliver, as the profiler saw them."""
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.zeros(1, options.hidden, dtype=torch.bfloat16))
    item_sizes = {"unsigned char": 1, "signed char": 1, "c10::BFloat16": 2, "float": 4}
    events: Any = profile.events()
    return sum(
        event.input_shapes[0][0] * item_sizes[event.input_dtypes[0]]
        for event in events
        if event.name.startswith("c10d::")
    )


def compare(
    what: str, values: dict[str, float], names: tuple[str, ...], rival: str, target: float | None
) -> list[Row]:
    return [Row(what, name, values[name], rival, values[rival], target) for name in names]


def unsharded_rows(options: argparse.Namespace) -> list[Row]:
    rival = "torchao int8_weight_only"
    models = build(("bf16", rival, *FROZEN), options)
    rows = []
    for batch in BATCHES:
        what, times = f"unsharded forward, batch {batch} (ms)", forward_ms(models, batch, options)
        rows += compare(what, times, FROZEN, rival, TIME_TARGET)
        rows += compare(what, times, ("int8",), "bf16", None)
    return rows


def sharded_rows(options: argparse.Namespace) -> list[Row]:
    rival = "torchao int8_training"
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    models = build(("bf16", rival, *FROZEN, *TRAINING), options)
    for model in models.values():
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    held = {name: sum(map(storage_bytes, m.parameters())) / 2**20 for name, m in models.items()}
    moved = {name: gathered_bytes(model, options) / 2**20 for name, model in models.items()}
    rows = compare("weights per rank (MiB)", held, FROZEN, "bf16", BYTES_TARGET)
    rows += compare("gathered per forward (MiB)", moved, FROZEN + TRAINING, "bf16", BYTES_TARGET)
    for batch in BATCHES:
        what, times = f"sharded forward, batch {batch} (ms)", forward_ms(models, batch, options)
        rows += compare(what, times, FROZEN + TRAINING, rival, TIME_TARGET)
        rows += compare(what, times, ("int8",), "bf16", None)
    return rows


def run_rank(rank: int, store: str, options: argparse.Namespace, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD_SIZE)
    rows = sharded_rows(options)
    if rank == 0:
        results.put([tuple(row) for row in rows])
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description="Benchmark the native int8/fp8 tensor on the CPU.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--intermediate", type=int, default=11008)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    print(
        f"torch {torch.__version__}, torchao {torchao.__version__}, "
        f"{torch.backends.cpu.get_cpu_capability()}, {WORLD_SIZE} ranks of one thread, "
        f"bf16 {options.hidden}-{options.intermediate}-{options.hidden}"
    )
    rows = unsharded_rows(options)
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, (f"file://{folder}/store", options, results), nprocs=WORLD_SIZE)
    rows += [Row(*fields) for fields in results.get()]
    print(*rows, sep="\n")
    return int(any(row.missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
