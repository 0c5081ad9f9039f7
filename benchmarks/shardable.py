"""What `shardable` costs: time against the floor, memory against a rank's share, graph breaks.

    python benchmarks/shardable.py [--only time calls memory compile] [--recipes R ...]
                                   [--rounds N] [--width N] [--depth N] [--tokens N ...]

Prints ratios measured within this run, and exits 1 if one misses its target. The floor is the
library's model with its weights replicated, plus sharded dummy parameters of the same bytes. A time
is the CPU time of a step (the mean over ranks), the least of several rounds that take the variants
in turn. `calls` is the same on layers so small that Python is the whole cost, unsharded too. Needs
bitsandbytes and torchao, and for the peaks Linux with glibc.
"""

import argparse
import gc
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from qfsdp_matrix import shardable

WORLD_SIZE = 2
RECIPES = ("bitsandbytes nf4", "bitsandbytes int8", "torchao int8_weight_only")
TIME_TARGET, CALL_TARGET, SHARE_TARGET = 1.1, 1.2, 1.05

# What was measured, its value, and its target if it has one.
Row = tuple[str, float, float | None]


def quantized(recipe: str, inputs: int, outputs: int) -> nn.Module:
    if recipe == "bitsandbytes nf4":
        layer = bnb.nn.Linear4bit(inputs, outputs, False, torch.float32, False, "nf4")
    elif recipe == "bitsandbytes int8":
        layer = bnb.nn.Linear8bitLt(inputs, outputs, False, has_fp16_weights=False)
    else:
        quantize_(
            parent := nn.Sequential(nn.Linear(inputs, outputs, False)), Int8WeightOnlyConfig()
        )
        return parent[0]
    return layer.to("cpu")  # type: ignore[no-any-return]


class LowRank(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(width, 2) / width)
        self.b = nn.Parameter(torch.randn(2, width) / width)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.a @ self.b


class Block(nn.Module):
    def __init__(self, recipe: str, width: int) -> None:
        super().__init__()
        self.up, self.down = (
            quantized(recipe, width, 2 * width),
            quantized(recipe, 2 * width, width),
        )
        self.lora = LowRank(width)
        self.recompute = False

    def compute(self, x: Tensor) -> Any:
        return x + self.down(self.up(x).relu()) + self.lora(x)

    def forward(self, x: Tensor) -> Any:
        if self.recompute:
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)


def build(recipe: str, options: argparse.Namespace) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block(recipe, options.width) for _ in range(options.depth)))


def shard(model: nn.Sequential, generation: int, ignored: list[nn.Parameter]) -> nn.Module:
    if generation == 1:
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block, LowRank]),
            use_orig_params=True,
            device_id=torch.device("cpu"),
            ignored_states=ignored or None,
        )
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, ignored_params=set(ignored))
    return model


def floor(model: nn.Sequential, generation: int, sizes: list[int]) -> nn.Module:
    weights = [p for p in model.parameters() if not p.requires_grad]
    dtype = torch.float32 if generation == 1 else torch.uint8
    for block in model:
        for index, size in enumerate(sizes):
            dummy = nn.Parameter(torch.zeros(size // dtype.itemsize, dtype=dtype), False)
            block.register_parameter(f"dummy{index}", dummy)
    return shard(model, generation, weights)


def recomputing(model: nn.Sequential) -> nn.Sequential:
    """A prepared torchao layer runs again in its backward, so as to keep no dequantized weight."""
    for layer in model.modules():
        if type(getattr(layer, "weight", None)).__module__.startswith("torchao"):
            vars(layer)["forward"] = partial(
                checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
            )
    return model


def step(model: nn.Module, tokens: int, options: argparse.Namespace) -> None:
    model(torch.randn(tokens, options.width, requires_grad=True)).square().mean().backward()
    model.zero_grad()


def least_times(variants: dict[str, nn.Module], tokens: int, options: Any) -> dict[str, float]:
    least = dict.fromkeys(variants, float("inf"))
    for _ in range(options.rounds + 1):  # one more, as the first warms up
        for name, model in variants.items():
            dist.barrier()
            start = time.process_time()
            step(model, tokens, options)
            spent = torch.tensor(time.process_time() - start)
            dist.all_reduce(spent)
            least[name] = min(least[name], spent.item() / WORLD_SIZE)
    return least


def measure_time(options: argparse.Namespace, target: float = TIME_TARGET) -> Iterator[Row]:
    for recipe in options.recipes:
        for generation in 2, 1:
            prepared = shardable.prepare_(build(recipe, options), for_fsdp1=generation == 1)
            sizes = [p.nbytes for p in prepared[0].parameters() if not p.requires_grad]
            variants = {
                "shardable": shard(prepared, generation, []),
                "floor": floor(recomputing(build(recipe, options)), generation, sizes),
            }
            if recipe.startswith("torchao"):
                variants["not recomputing"] = floor(build(recipe, options), generation, sizes)
            if (recipe, generation) == ("bitsandbytes nf4", 2):
                variants["unaided"] = shard(build(recipe, options), generation, [])
            for tokens in options.tokens:
                least = least_times(variants, tokens, options)
                base = least.pop("floor")
                for name, seconds in least.items():
                    what = f"{recipe}, FSDP{generation}, {tokens} tokens: {name} / floor"
                    limit = target if name == "shardable" else None
                    yield f"{what} ({base * 1000:.0f} ms)", seconds / base, limit


def measure_calls(options: argparse.Namespace) -> Iterator[Row]:
    small = argparse.Namespace(recipes=options.recipes, width=64, depth=8, tokens=[4], rounds=100)
    for recipe in options.recipes:
        library, other = (
            nn.Sequential(*(quantized(recipe, 64, 64) for _ in range(16))) for _ in range(2)
        )
        least = least_times({"library": library, "ours": shardable.prepare_(other)}, 4, small)
        what = f"{recipe}, unsharded: shardable / library"
        each = least["library"] / len(library)
        yield f"{what} ({each * 1e6:.0f} us a layer)", least["ours"] / least["library"], CALL_TARGET
    yield from measure_time(small, CALL_TARGET)


def live_bytes() -> int:
    gc.collect()
    kinds = (Tensor, nn.Parameter, bnb.nn.Params4bit, bnb.nn.Int8Params)
    storages = [t.untyped_storage() for t in gc.get_objects() if type(t) in kinds]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak(work: Callable[[], object]) -> int:
    """How far the resident set rises above where it stood."""

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets that mark
    start = high_water()
    work()
    return high_water() - start


def memory_rows(recipe: str, generation: int, options: argparse.Namespace) -> list[Row]:
    start = live_bytes()
    model = build(recipe, options)
    whole = live_bytes() - start
    preparing = peak(lambda: shardable.prepare_(model, for_fsdp1=generation == 1))
    sharded = shard(model, generation, [])
    held = live_bytes() - start
    step(sharded, min(options.tokens), options)
    held = max(held, live_bytes() - start)
    stepping = peak(lambda: step(sharded, min(options.tokens), options))
    for module in sharded.modules():
        if isinstance(module, Block):
            module.recompute = True
    recomputing = peak(lambda: step(sharded, min(options.tokens), options))
    exporting: list[Any] = [None] * WORLD_SIZE
    dist.all_gather_object(exporting, peak(lambda: shardable.full_state_dict(sharded)))
    what = f"{recipe}, FSDP{generation}:"
    return [
        (
            f"{what} held / share ({whole / WORLD_SIZE / 2**20:.0f} MiB)",
            held * WORLD_SIZE / whole,
            SHARE_TARGET,
        ),
        (f"{what} peak of preparing / model", preparing / whole, None),
        (f"{what} peak of a step / model", stepping / whole, None),
        (f"{what} peak of a step that recomputes / model", recomputing / whole, None),
        (f"{what} peak of exporting, rank 0 / model", exporting[0] / whole, None),
        (f"{what} peak of exporting, other ranks / model", max(exporting[1:]) / whole, None),
    ]


def measure_memory(options: argparse.Namespace) -> Iterator[Row]:
    small = argparse.Namespace(width=64, depth=1, tokens=[1])
    for recipe in options.recipes:
        for generation in 2, 1:
            memory_rows(recipe, generation, small)  # loads the code, which is resident too
            yield from memory_rows(recipe, generation, options)


def count_graphs(block: nn.Module) -> int:
    graphs = []

    def keep(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    # With work before and after each of the two layers, every break starts another graph.
    torch.compile(lambda x: block(x + 1), backend=keep)(torch.ones(1, 64))
    return len(graphs)


def measure_compile(options: argparse.Namespace) -> Iterator[Row]:
    for recipe in options.recipes:
        ours = count_graphs(shardable.prepare_(Block(recipe, 64)))
        yield f"{recipe}: graphs / the library's", ours / count_graphs(Block(recipe, 64)), 1.0


PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "time": measure_time,
    "calls": measure_calls,
    "memory": measure_memory,
    "compile": measure_compile,
}


def run_rank(rank: int, store: str, part: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD_SIZE)
    gc.freeze()  # or collections would go through all that was imported
    missed = False
    for what, value, target in PARTS[part](options):
        over = target is not None and value > target
        missed |= over
        verdict = "" if target is None else f"<= {target:.2f}  {'MISSED' if over else 'met'}"
        if rank == 0:
            print(f"{what:<82}{value:7.3f}  {verdict}", flush=True)
    dist.destroy_process_group()
    if missed and rank == 0:
        Path(options.folder, "missed").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what shardable costs.")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--recipes", choices=RECIPES, nargs="+", default=RECIPES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64])
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    with tempfile.TemporaryDirectory() as options.folder:
        for part in options.only:
            # Has glibc give freed tensors back at once, so that the resident set follows them.
            os.environ.update({"MALLOC_MMAP_THRESHOLD_": "65536"} if part == "memory" else {})
            store = f"file://{options.folder}/{part}"
            mp.spawn(run_rank, (store, part, options), nprocs=WORLD_SIZE)
            os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)
        sys.exit(Path(options.folder, "missed").exists())


if __name__ == "__main__":
    main()
