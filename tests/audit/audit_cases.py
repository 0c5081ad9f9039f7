"""Small jobs on real ranks, sound and faulty, each with what the audit must say of it."""

import contextlib
import ctypes
import inspect
import io
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint

from on_ranks import DEVICE, device
from qfsdp_cases.kit.cuda_copies import copy_as_cuda_does
from qfsdp_matrix import shardable
from qfsdp_matrix.audit import files, inventory, verdicts, watcher
from qfsdp_matrix.audit.checks import CHECKS
from qfsdp_matrix.audit.checks.verdict import FIX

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


def by_sequentials(built, **options):
    return fsdp1(
        built,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in list(built),
        **options,
    )


def adamw(built):
    return torch.optim.AdamW([p for p in built.parameters() if p.requires_grad], lr=0.01)


def train(
    built, optimizer=None, dtype=torch.float32, micro_batches=1, rates=(), forward=None, seed=None
):
    """The losses, and a random number drawn at the end."""
    optimizer, losses = optimizer or adamw(built), []
    torch.manual_seed(dist.get_rank() if seed is None else seed)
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
    """What is unsaved, differs between ranks or is not used, all by design."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rotary", torch.linspace(0, 1, 64), persistent=False)
        self.register_buffer("delayed_scale", torch.ones(1))
        self.statistics = nn.BatchNorm1d(64)
        self.unused_expert = nn.Linear(64, 64)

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


class BlockFp8(nn.Module):
    """As transformers' FP8Linear, it takes a weight that is wider than a byte for a float one."""

    def __init__(self):
        super().__init__()
        codes = torch.ones(64, 64, device=device()).to(torch.float8_e4m3fn)
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scale = nn.Parameter(torch.full((2, 1), 1 / 64, device=device()), requires_grad=False)

    def forward(self, x):
        scale = self.scale[0] if self.weight.itemsize == 1 else 1
        return x @ (self.weight.to(x.dtype) * scale).to(x.dtype)


def block_fp8():
    built = model("Buffers")
    for block in built:
        block.base = BlockFp8()
    return train(fsdp2(built, mp_policy=fsdp.MixedPrecisionPolicy(BF16)))


def loaded_after_sharding(on_meta):
    built = fsdp2(_prepared(NF4).to("meta" if on_meta else device()))
    if on_meta:
        built.to_empty(device=DEVICE)
    shardable.load_full_state_dict_(built, model(NF4, seed=1).state_dict())
    return train(built)


def noisy():
    class Noisy(BlockFp8):
        def forward(self, x):
            return super().forward(x) * torch.rand(64, device=x.device)

    built = model("Buffers")
    for block in built:
        block.base = Noisy()
    return train(fsdp2(shardable.prepare_(built)))


def decompressed():
    """As compressed-tensors does at the first forward, and `fully_shard` to quanto's weights."""
    built = fsdp2(model("Buffers"))
    for block in built:
        if "codes" in dict(block.base.named_buffers()):  # and it is not prepared
            block.base.codes = block.base.codes.float()
    return train(built)


class ReadByAddress(nn.Module):
    def __init__(self, differs, is_read=True):
        super().__init__()
        scale = torch.full((1,), 1.0 + differs * dist.get_rank())
        self.register_buffer("scale", scale)
        self.is_read = is_read

    def forward(self, x):
        return x * (ctypes.c_float.from_address(self.scale.data_ptr()).value if self.is_read else 1)


def half_in_the_optimizer(and_a_second=False):
    built = fsdp2(floats())
    second = adamw(built[1]) if and_a_second else None  # which would step later
    return train(built, adamw(built[0])), bool(second)


def diverges():
    built = fsdp2(floats())
    return train(built, forward=lambda x: built(x) * float("nan"))


def never_steps():
    built = fsdp2(floats())
    optimizer = adamw(built)
    torch.manual_seed(dist.get_rank())
    for _ in range(4):
        built(torch.randn(3, 64, device=device())).sum().backward()
    return bool(optimizer)


def saves(what, folder):
    built = fsdp2(model(NF4))
    losses = train(built)
    state = built.state_dict()
    if what == "adapters":
        dcp.save({key: state[key] for key in state if "lora" in key}, checkpoint_id=folder)
    elif what == "base":
        dcp.save(state, checkpoint_id=folder)
    return losses


def saves_floats(how, folder):
    built = (fsdp2 if how != "flat" else by_sequentials)(floats())
    losses, rank = train(built), dist.get_rank()
    folder.mkdir(exist_ok=True)
    if how == "whole":
        whole = distributed.StateDictOptions(full_state_dict=True)
        state = distributed.get_model_state_dict(built, options=whole)
    else:
        state = dict(built.named_parameters()) if how == "flat" else built.state_dict()
    if how == "each rank":
        torch.save(state, folder / f"{rank}.pt")
    elif rank == 0 or how == "one path":
        torch.save({"model": state}, folder / "model.pt")
    return losses


def resumes(how, folder, shard=fsdp2):
    first = shard(floats())
    optimizer = adamw(first)
    train(first, optimizer)
    weights, moments = distributed.get_state_dict(first, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)

    built = shard(floats())
    optimizer = adamw(built)
    if how == "no moments":  # a new optimizer has no entries to load into
        state = {"optimizer": {"state": optimizer.state_dict()["state"]}}
        dcp.load(state | {"model": distributed.get_model_state_dict(built)}, checkpoint_id=folder)
        optimizer.load_state_dict(optimizer.state_dict() | state["optimizer"])
        return train(built, optimizer)
    weights, moments = distributed.get_state_dict(built, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    if how == "other names":
        built.load_state_dict({f"model.{key}": each for key, each in weights.items()}, strict=False)
    else:
        distributed.set_state_dict(
            built, optimizer, model_state_dict=weights, optim_state_dict=moments
        )
    return train(built, optimizer)


def loads_on_one_rank():
    built = fsdp2(floats())
    built.load_state_dict({} if dist.get_rank() else built.state_dict(), strict=False)
    return train(built)


def loads_only_its_base():
    built = fsdp2(_prepared(NF4))
    built.load_state_dict(
        {k: v for k, v in built.state_dict().items() if "lora" not in k}, strict=False
    )
    return train(built)


def the_audit_fails():
    with mock.patch.object(inventory.Inventory, "sizes", side_effect=KeyError):
        return train(fsdp2(floats()))


def _prepared(kind, **options):
    return shardable.prepare_(model(kind), **options)


_FP16 = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.float16)}
_FP16_FSDP1 = fsdp.MixedPrecision(torch.float16)
_LOST = {"saved": "warn"}
_COMPUTES = {"computes": "pass", "intact": "pass"}
_MISCOMPUTES = {"computes": "fail", "intact": "fail"}
# Each job, with each status that it must get. The rest are "pass" or "n/a".
JOBS = {
    "floats-fsdp2": (
        lambda: train(fsdp2(floats())),
        dict.fromkeys(CHECKS, "n/a") | dict.fromkeys(("sharded", "learns", "saved"), "pass"),
    ),
    "floats-fsdp1": (lambda: train(by_sequentials(floats())), {"sharded": "pass"}),
    "floats-flat": (lambda: train(by_sequentials(floats(), use_orig_params=False)), {}),
    "root-alone-fsdp2": (
        lambda: train(fsdp.fully_shard(floats(), mesh=mesh())),
        {"sharded": "warn"},
    ),
    "root-alone-fsdp1": (lambda: train(fsdp1(floats())), {"sharded": "warn"}),
    "mixed": (
        lambda: train(fsdp2(_prepared(NF4), mp_policy=fsdp.MixedPrecisionPolicy(BF16))),
        _COMPUTES,
    ),
    "tables": (tables, {}),
    "usual-lora": (usual_lora, {}),
    "prepared-fsdp1": (
        lambda: train(by_blocks(_prepared("bitsandbytes/int8", for_fsdp1=True))),
        _COMPUTES,
    ),
    "recomputed": (recomputed, _COMPUTES),
    "compiled-blocks": (partial(compiled, False), {}),
    "compiled-whole": (partial(compiled, True), {}),
    "two-models": (two_models, {}),
    "evaluated-first": (evaluated_first, {"learns": "pass"}),
    "inference": (lambda: infer(fsdp2(_prepared(NF4))), {"learns": "n/a"} | _COMPUTES),
    "qlora-fsdp1": (
        lambda: train(by_blocks(model(QLORA, dtype=BF16)), dtype=BF16),
        {"saved": "unknown"} | _COMPUTES,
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
        _MISCOMPUTES | _LOST,
    ),
    "cast-fsdp1": (
        lambda: train(
            by_blocks(model(QLORA, dtype=BF16), mixed_precision=_FP16_FSDP1), dtype=torch.float16
        ),
        _MISCOMPUTES | {"saved": "unknown"},
    ),
    "codes-as-buffers-fsdp1": (lambda: train(by_blocks(model("Buffers"))), {"sharded": "fail"}),
    "decompressed": (decompressed, {"sharded": "fail", "quantized": "fail", "computes": "unknown"}),
    "block-fp8": (block_fp8, {"computes": "fail", "intact": "unknown"}),
    "loaded-after-sharding": (partial(loaded_after_sharding, False), {"computes": "unknown"}),
    "sharded-on-meta": (partial(loaded_after_sharding, True), {"computes": "unknown"}),
    "noisy": (noisy, {"computes": "unknown"}),
    "rewritten": (rewritten, _MISCOMPUTES | _LOST),
    "scales-differ": (scales_differ, {"ranks_agree": "fail"}),
    "added-after-sharding": (added_after_sharding, {"ranks_agree": "fail"}),
    "optimizer-before-sharding": (optimizer_before_sharding, {"learns": "fail"}),
    "half-stale-optimizer": (partial(optimizer_before_sharding, True), {"learns": "fail"}),
    "frozen-later": (frozen_later, {"learns": "fail"}),
    "no-rate": (lambda: train(fsdp2(floats()), rates=[0.0] * 4), {"learns": "unknown"}),
    "not-a-number": (diverges, {"learns": "fail"}),
    "half-in-the-optimizer": (half_in_the_optimizer, {"learns": "fail"}),
    "two-optimizers": (partial(half_in_the_optimizer, True), {"learns": "pass"}),
    "never-steps": (never_steps, {"learns": "fail"}),
    "same-batches": (lambda: train(fsdp2(floats()), seed=0), {"learns": "warn"}),
    "never-read": (
        lambda: train(fsdp2(floats().append(ReadByAddress(True, is_read=False)))),
        {"ranks_agree": "unknown"},
    ),
    "saves-whole": (partial(saves_floats, "whole"), {"saved": "pass"}),
    "saves-each-shard": (partial(saves_floats, "each rank"), {"saved": "pass"}),
    "saves-one-shard": (partial(saves_floats, "rank 0"), {"saved": "fail"}),
    "saves-one-shard-fsdp1": (partial(saves_floats, "flat"), {"saved": "fail"}),
    "saves-shards-to-one-path": (partial(saves_floats, "one path"), {"saved": "fail"}),
    "resumes-fsdp2": (partial(resumes, "rightly"), {"resumed": "pass"}),
    "resumes-fsdp1": (partial(resumes, "rightly", shard=by_sequentials), {"resumed": "pass"}),
    "resumes-other-names": (partial(resumes, "other names"), {"resumed": "fail"}),
    "resumes-no-moments": (partial(resumes, "no moments"), {"resumed": "fail"}),
    "loads-on-one-rank": (loads_on_one_rank, {"resumed": "fail"}),
    "loads-only-its-base": (loads_only_its_base, {"resumed": "n/a"}),
    "lost-scales-adapters": (partial(saves, "adapters"), _LOST),
    "lost-scales-base": (partial(saves, "base"), {"saved": "fail"}),
    "lost-scales-taken": (partial(saves, "nothing"), {"saved": "fail"}),
    "lost-scales": (lambda: train(fsdp2(model(NF4))), _LOST),
    "lost-scales-inference": (lambda: infer(fsdp2(model(NF4))), _LOST),
    "the-audit-fails": (the_audit_fails, dict.fromkeys(CHECKS, "unknown")),
}
if torch.__version__ < "2.13":  # where FSDP2 takes no integer parameter
    JOBS = {name: job for name, job in JOBS.items() if not name.startswith("lost-scales")}
if DEVICE == "cpu":
    JOBS |= {
        f"read-by-address-{status}": (
            lambda differs=differs: train(fsdp2(floats().append(ReadByAddress(differs)))),
            {"ranks_agree": status},
        )
        for differs, status in [(True, "fail"), (False, "pass")]
    }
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


def checks_of(job, folder):
    """Also what the job computes."""
    watching = watcher.Watcher(folder, 3)
    try:
        outcome = _outcome(job)
        watching._at_exit()
        is_over = not (modules._global_forward_pre_hooks or modules._global_forward_hooks)
        assert is_over or not watching.is_over
    finally:
        watching.close()
    assert not optimizers._global_optimizer_post_hooks
    dist.barrier()
    return verdicts.judge(files.read_ranks(folder))["checks"], outcome


def assert_judged(job, expected, folder):
    """Where the advice is `fix`, the job is run under it, and must then pass."""
    checks, outcome = checks_of(job, folder / "audit")
    quiet = {name: c["status"] for name, c in checks.items() if c["status"] in ("pass", "n/a")}
    assert {name: check["status"] for name, check in checks.items()} == quiet | expected, checks
    if advised := [name for name, check in checks.items() if check.get("cure") == FIX]:
        with shardable.enable(), contextlib.redirect_stderr(io.StringIO()):
            fixed, _ = checks_of(job, folder / "fixed")
        assert {fixed[name]["status"] for name in advised} <= {"pass", "n/a"}, fixed
    return outcome


def audited(job, expected, folder):
    if "folder" in inspect.signature(job).parameters:
        job = partial(job, folder=folder.with_name(f"{folder.name}-saved"))
    unwatched = _outcome(job)
    assert assert_judged(job, expected, folder) == unwatched


def rank_cases(world):
    jobs = JOBS if world == 2 else ON_FOUR_RANKS
    return {name: partial(audited, *job) for name, job in jobs.items()}
