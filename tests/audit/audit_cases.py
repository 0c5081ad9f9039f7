"""Small jobs on real ranks, sound and faulty, each with what the audit must say of it."""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint

from on_ranks import DEVICE, device
from qfsdp_cases.kit.cuda_copies import copy_as_cuda_does
from qfsdp_matrix import shardable
from qfsdp_matrix.audit import inventory, verdicts, watcher

sys.path.insert(0, str(Path(__file__).parents[1] / "shardable"))
from shardable_models import Block, LowRank, model
from shardable_sharding import fsdp1, mesh

NF4, QLORA, BF16 = "bitsandbytes/nf4", "bitsandbytes/qlora", torch.bfloat16


def preload():
    import bitsandbytes  # noqa: F401
    import torchao.quantization  # noqa: F401


def floats():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1), nn.Linear(64, 64)) for _ in range(2)
    ]
    return nn.Sequential(*blocks).to(device())


def fsdp2(built, **options):
    for unit in (*built, built):
        fsdp.fully_shard(unit, **{"mesh": mesh()} | options)
    return built


def by_blocks(built, **options):
    return fsdp1(built, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]), **options)


def adamw(built):
    return torch.optim.AdamW([p for p in built.parameters() if p.requires_grad], lr=0.01)


def train(built, optimizer=None, dtype=torch.float32, micro_batches=1, rates=(), forward=None):
    """The losses, and a random number drawn at the end."""
    optimizer, losses = optimizer or adamw(built), []
    torch.manual_seed(dist.get_rank())
    for step in range(4):
        for group in optimizer.param_groups if rates else ():
            group["lr"] = rates[step]
        for _ in range(micro_batches):
            x = torch.randn(3, 64, dtype=dtype, device=device(), requires_grad=True)
            loss = (forward or built)(x).float().square().mean()
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, torch.rand(()).item()


def infer(built, calls=4):
    torch.manual_seed(dist.get_rank())
    with torch.inference_mode():
        return [built(torch.randn(3, 64, device=device())).sum().item() for _ in range(calls)]


class Tables(nn.Module):
    """What is unsaved, differs between ranks or is never used, all by design."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rotary", torch.linspace(0, 1, 64), persistent=False)
        self.register_buffer("delayed_scale", torch.ones(1))
        self.statistics = nn.BatchNorm1d(64)
        self.unused_expert = nn.Linear(64, 64)
        self.never_read = torch.full((4,), float(dist.get_rank()))

    def forward(self, x):
        if not hasattr(self, "cache"):
            self.cache = torch.arange(64.0, device=x.device).cos()
        scaled = x / self.delayed_scale.clone()
        self.delayed_scale.copy_(x.detach().abs().max())
        return self.statistics(scaled * self.rotary + self.cache)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, 64, 64) / 8, requires_grad=False)

    def forward(self, x):
        return x @ self.weights.sum(0)


def tables():
    return train(fsdp2(floats().append(Tables())))


def usual_lora():
    built = shardable.prepare_(model("bitsandbytes/nf4_double_quant"))
    for block in built:
        nn.init.zeros_(block.lora.b)
    built.embedding = nn.Embedding(4096, 64).requires_grad_(False)
    for unit in (built[0], built[1], built):
        fsdp.fully_shard(unit, mesh=mesh())
    built.forward = lambda x: built[1](built[0](x))
    return train(built, micro_batches=4, rates=(0.0, 1e-3, 2e-3, 3e-3))


def recomputed():
    built = fsdp2(shardable.prepare_(model("torchao/int8_weight_only")))
    for block in built:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return train(built)


def compiled(whole):
    torch.compiler.reset()
    built = floats()
    for block in () if whole else built:
        block.compile(backend="aot_eager")
    built = fsdp2(built)
    return train(built, forward=torch.compile(built, backend="aot_eager") if whole else None)


def two_models():
    policy, reference, teacher = fsdp2(floats()), fsdp2(floats().requires_grad_(False)), floats()
    return train(policy, forward=lambda x: policy(x) - reference(x) - teacher(x).detach())


def evaluated_first():
    built = fsdp2(floats())
    with torch.no_grad():
        for _ in range(5):
            built(torch.ones(3, 64))
    return train(built)


def tensor_parallel():
    grid = init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    built = floats()
    for block in built:
        parallelize_module(block, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        block.register_buffer("scale", torch.tensor(1.0 + grid["tp"].get_local_rank()))
        block[0].register_forward_hook(lambda m, a, output, block=block: output * block.scale)
    return train(fsdp2(built, mesh=grid["dp"]))


def hsdp(generation, odd_rank=None):
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    built = model("Buffers")
    built[0].base.scale *= 2 if dist.get_rank() in (odd_rank or ()) else 1
    if not odd_rank:
        shardable.prepare_(built, for_fsdp1=generation == 1)
    if generation == 2:
        return train(fsdp2(built, mesh=grid))
    hybrid = fsdp.ShardingStrategy.HYBRID_SHARD
    return train(by_blocks(built, device_mesh=grid, sharding_strategy=hybrid))


def rewritten():
    built = fsdp2(model(QLORA, dtype=BF16))
    copy_as_cuda_does(built)
    return train(built, dtype=BF16)


def scales_differ():
    built = model("Parameters")
    built[1].register_buffer("smoothing", torch.full((64,), 1.0 + dist.get_rank()))
    built[1].norm.register_forward_hook(lambda m, a, output: output * built[1].smoothing)
    return train(fsdp2(shardable.prepare_(built)))


def added_after_sharding():
    built = fsdp2(floats())
    return train(built.append(LowRank(64, 64).to(device())))


def optimizer_before_sharding(only_one_block=False):
    built = floats()
    fsdp.fully_shard(built[0], mesh=mesh()) if only_one_block else None
    optimizer = adamw(built)
    for unit in (built[1], built):
        fsdp.fully_shard(unit, mesh=mesh())
    return train(built, optimizer)


def frozen_later():
    built = fsdp2(floats())
    optimizer = adamw(built)
    return train(built.requires_grad_(False), optimizer)


def the_audit_fails():
    with mock.patch.object(inventory.Inventory, "sizes", side_effect=KeyError):
        return train(fsdp2(floats()))


def _prepared(kind, **options):
    return shardable.prepare_(model(kind), **options)


_FP16 = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.float16)}
_LOST = {"saved": "fail"}
# Each job, and every status but "pass" that it must get.
JOBS = {
    "floats-fsdp2": (lambda: train(fsdp2(floats())), {}),
    "floats-fsdp1": (lambda: train(fsdp1(floats())), {}),
    "floats-flat": (lambda: train(fsdp1(floats(), use_orig_params=False)), {}),
    "mixed": (lambda: train(fsdp2(_prepared(NF4), mp_policy=fsdp.MixedPrecisionPolicy(BF16))), {}),
    "tables": (tables, {}),
    "usual-lora": (usual_lora, {}),
    "prepared-fsdp1": (
        lambda: train(by_blocks(_prepared("bitsandbytes/int8", for_fsdp1=True))),
        {},
    ),
    "recomputed": (recomputed, {}),
    "compiled-blocks": (partial(compiled, False), {}),
    "compiled-whole": (partial(compiled, True), {}),
    "two-models": (two_models, {}),
    "evaluated-first": (evaluated_first, {}),
    "inference": (lambda: infer(fsdp2(_prepared(NF4))), {}),
    "qlora-fsdp1": (
        lambda: train(by_blocks(model(QLORA, dtype=BF16)), dtype=BF16),
        {"saved": "unknown"},
    ),
    "ddp": (
        lambda: train(nn.parallel.DistributedDataParallel(model("bitsandbytes/nf4_double_quant"))),
        {"sharded": "fail"},
    ),
    "codes-as-buffers": (lambda: train(fsdp2(model("Buffers"))), {"sharded": "fail"}),
    "float-experts": (
        lambda: train(fsdp2(_prepared(NF4).append(Experts()))),
        {"quantized": "fail"},
    ),
    "cast": (
        lambda: train(fsdp2(model(QLORA, dtype=BF16), **_FP16), dtype=torch.float16),
        {"intact": "fail"} | _LOST,
    ),
    "rewritten": (rewritten, {"intact": "fail"} | _LOST),
    "scales-differ": (scales_differ, {"ranks_agree": "fail"}),
    "added-after-sharding": (added_after_sharding, {"ranks_agree": "fail"}),
    "optimizer-before-sharding": (optimizer_before_sharding, {"learns": "fail"}),
    "half-stale-optimizer": (partial(optimizer_before_sharding, True), {"learns": "fail"}),
    "frozen-later": (frozen_later, {"learns": "fail"}),
    "no-rate": (lambda: train(fsdp2(floats()), rates=[0.0] * 4), {"learns": "unknown"}),
    "lost-scales": (lambda: train(fsdp2(model(NF4))), _LOST),
    "lost-scales-inference": (lambda: infer(fsdp2(model(NF4))), _LOST),
    "the-audit-fails": (the_audit_fails, dict.fromkeys(verdicts.CHECKS, "unknown")),
}
if torch.__version__ < "2.13":  # where FSDP2 takes no integer parameter
    del JOBS["lost-scales"], JOBS["lost-scales-inference"]
_SPLICED = {"ranks_agree": "fail", "sharded": "fail"}
ON_FOUR_RANKS = {
    "tensor-parallel": (tensor_parallel, {}),
    "hsdp-fsdp2": (partial(hsdp, 2), {}),
    "hsdp-fsdp1": (partial(hsdp, 1), {}),
    "replicas-differ-fsdp2": (partial(hsdp, 2, (2, 3)), _SPLICED),
    "replicas-differ-fsdp1": (partial(hsdp, 1, (2, 3)), _SPLICED),
}


def _outcome(job):
    """What the job computes, and how many collectives it makes."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    return repr(job()), dist.group.WORLD._get_sequence_number_for_group() - before


def audited(job, expected, folder):
    unwatched = _outcome(job)
    watching = watcher.Watcher(folder, 3)
    try:
        assert _outcome(job) == unwatched
        assert not (modules._global_forward_pre_hooks or modules._global_forward_hooks)
    finally:
        watching.end()
    assert not optimizers._global_optimizer_post_hooks
    dist.barrier()
    checks = verdicts.judge(verdicts.read_ranks(folder))["checks"]
    statuses = {name: check["status"] for name, check in checks.items()}
    assert statuses == dict.fromkeys(checks, "pass") | expected, checks


def rank_cases(world):
    jobs = JOBS if world == 2 else ON_FOUR_RANKS
    return {name: partial(audited, *job) for name, job in jobs.items()}
