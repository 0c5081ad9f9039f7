"""What the notes say beyond any cell: that a way round works, and what a fault's cause is."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import on_ranks
from qfsdp_cases.kit.verdict import distance

RANKS = 4
BATCH = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def through_a_checkpoint(saved, loaded, folder):
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    return loaded


def precomputing_again_cures_a_loaded_float8_model(folder):
    from torchao import float8

    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    saved, used = (
        sharded(float8.convert_to_float8_training(net(s), config=config)) for s in (0, 1)
    )
    used(BATCH).sum().backward()
    torch.optim.SGD(used.parameters(), lr=0.01).step()
    float8.precompute_float8_dynamic_scale_for_fsdp(used)
    both = map(states.get_model_state_dict, (saved, used))
    states.set_model_state_dict(used, through_a_checkpoint(*both, folder))
    assert distance(used(BATCH), saved(BATCH)) > 0.01
    used.reshard()
    float8.precompute_float8_dynamic_scale_for_fsdp(used)
    assert distance(used(BATCH), saved(BATCH)) < 1e-6


def fsdp1_with_tensor_parallel_loads_other_moments(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def stepped(seed):
        styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(net(seed), mesh["tp"], styles)
        options = {"device_id": torch.device("cpu"), "use_orig_params": True}
        model = FullyShardedDataParallel(model, device_mesh=mesh["dp"], **options)
        optimizer = torch.optim.AdamW(model.parameters())
        model(BATCH).square().sum().backward()
        optimizer.step()
        return model, optimizer

    saved, other = stepped(0), stepped(1)
    both = (states.get_optimizer_state_dict(*run) for run in (saved, other))
    states.set_optimizer_state_dict(*other, through_a_checkpoint(*both, folder))
    moments = (torch.cat([s["exp_avg"] for s in o.state.values()]) for _, o in (other, saved))
    gaps = [0] * RANKS
    dist.all_gather_object(gaps, distance(*moments))
    assert max(gaps) > 0.1


def adapters_that_compress_froze_train_once_thawed(folder):
    import modelopt.torch.quantization as mtq

    model = net(0).requires_grad_(False)
    model[1].adapter = nn.Parameter(torch.ones(8))
    model[1].register_forward_hook(lambda layer, inputs, output: output * layer.adapter.mean())
    mtq.compress(mtq.quantize(sharded(model), mtq.INT8_DEFAULT_CFG, lambda m: m(BATCH)))
    assert not model[1].adapter.requires_grad
    model[1].adapter.requires_grad_(True)
    model(BATCH).sum().backward()
    assert model[1].adapter.grad.full_tensor().any()


def rank_cases(world):
    cases = (
        precomputing_again_cures_a_loaded_float8_model,
        fsdp1_with_tensor_parallel_loads_other_moments,
        adapters_that_compress_froze_train_once_thawed,  # last, since modelopt patches FSDP
    )
    return {case.__name__: case for case in cases}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return on_ranks.run([__name__], [RANKS], tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("case", rank_cases(RANKS))
def test_a_note_holds(check, case):
    check(__name__, RANKS, case)
