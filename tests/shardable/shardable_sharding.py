"""Shards the models of these tests, and holds the checks that several libraries go through."""

import gc
import json
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shardable_models import Block, assert_same, batch, model, output_and_gradient
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh

from on_ranks import DEVICE, device
from qfsdp_matrix import shardable

GENERATIONS = ("fsdp1", "fsdp2")


def mesh():
    return init_device_mesh(DEVICE, (dist.get_world_size(),))


def fsdp1(module, **options):
    defaults = {"use_orig_params": True, "device_id": device()}
    return fsdp.FullyShardedDataParallel(module, **defaults | options)


def shard(module, generation, **options):
    if not any(name.endswith(".shardable") for name, _ in module.named_modules()):
        shardable.prepare_(module, for_fsdp1=generation == "fsdp1")
    if generation == "fsdp1":
        return fsdp1(module, **{"auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy([Block])} | options)
    for unit in (*module, module):
        fsdp.fully_shard(unit, mesh=mesh(), **options)
    return module


def assert_matches(sharded, reference, dtype=torch.float32):
    x = batch(dtype)
    actual, expected = output_and_gradient(sharded, x), output_and_gradient(reference, x)
    assert_same(actual[0], expected[0])
    # FSDP2 sums a unit's input gradients in another order.
    torch.testing.assert_close(actual[1], expected[1], **_LOOSE if dtype.itemsize == 2 else {})
    sharded.zero_grad()


_LOOSE = {"atol": 0.1, "rtol": 0.05}


def assert_exports(sharded, reference):
    expected = reference.state_dict() if dist.get_rank() == 0 else {}
    assert_same(shardable.full_state_dict(sharded), expected)


def live_bytes():
    gc.collect()
    plain = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in plain]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _checkpoint(folder, kind, generation):
    return folder.parent / f"{kind.replace('/', '-')}-{generation}"


def train_and_save(kind, generation, folder):
    reference, sharded = model(kind), shard(model(kind), generation)
    assert_matches(sharded, reference)
    with torch.no_grad():
        assert_same(sharded.eval()(batch()), reference.eval()(batch()))
    assert_exports(sharded, reference)
    dcp.save(get_model_state_dict(sharded), checkpoint_id=_checkpoint(folder, kind, generation))


def load_at_another_world_size(kind, generation, folder):
    sharded = shard(model(kind, seed=1), generation)
    output_and_gradient(sharded, batch())
    state = get_model_state_dict(sharded)
    dcp.load(state, checkpoint_id=_checkpoint(folder, kind, generation))
    set_model_state_dict(sharded, state)
    assert_matches(sharded, model(kind))

    third = model(kind, seed=2)
    with torch.no_grad():
        sharded(batch())  # leaves the root gathered
    shardable.load_full_state_dict_(sharded, third.state_dict() if dist.get_rank() == 0 else None)
    assert_matches(sharded, third)


def load_stored(kind, generation, written_under, folder):
    path = (
        Path(__file__).parent / "data/distributed_1" / f"{kind.replace('/', '-')}-{written_under}"
    )
    built = model(kind, seed=1, depth=1)
    shardable.prepare_(built, for_fsdp1=written_under != "fsdp2" and torch.__version__ >= "2.13")
    sharded = shard(built, generation)
    state = get_model_state_dict(sharded)
    dcp.load(state, checkpoint_id=path)
    set_model_state_dict(sharded, state)
    expected = torch.tensor(json.loads((path / "first_output.json").read_text()))
    tolerance = {} if DEVICE == "cpu" else _LOOSE  # it was recorded with a CPU's kernels
    torch.testing.assert_close(sharded(batch())[0].cpu(), expected, **tolerance)


def stored_checkpoints(kinds):
    """Cases for the distributed checkpoints that a9c7fc7 wrote, which are never made again."""
    # Before torch 2.13, FSDP2's keys are those of FSDP1.
    written = {"fsdp1": "fsdp1", "fsdp2": "fsdp2" if torch.__version__ >= "2.13" else "fsdp1"}
    return {
        f"stored-{kind}-{generation}": partial(load_stored, kind, generation, written[generation])
        for kind in kinds
        for generation in GENERATIONS
    }
