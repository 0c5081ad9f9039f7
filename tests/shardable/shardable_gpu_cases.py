"""What a GPU does otherwise, imitated on CPU ranks."""

from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from shardable_fsdp_cases import NF4, refused
from shardable_models import assert_same, batch, cast, model, output_and_gradient
from shardable_sharding import GENERATIONS, assert_matches, fsdp1, mesh, shard
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from on_ranks import DEVICE
from qfsdp_matrix import shardable
from qfsdp_matrix.shardable import prepare
from qfsdp_matrix.shardable.core import location, views
from qfsdp_matrix.shardable.export import ranks

QLORA = "bitsandbytes/qlora"


def _copy_as_cuda_does(targets, sources, copy=torch._foreach_copy_):
    copy(targets, sources)
    for target, source in zip(targets, sources, strict=True):
        if target.dtype == source.dtype and target.dtype in (torch.bfloat16, torch.float16):
            target.view(torch.int16)[target.isnan()] = 0x7FFF


def _off_the_cpu():
    return mock.patch.object(torch.Tensor, "is_cpu", False)


def rewritten_nans_are_refused_with_the_cure(folder):
    def sharded(**options):
        built = shardable.prepare_(model(QLORA, dtype=torch.bfloat16), **options)
        built(batch(torch.bfloat16))  # which must not count as a check of the gathered bytes
        return fsdp.fully_shard(built, mesh=mesh())

    with mock.patch("torch._foreach_copy_", _copy_as_cuda_does), _off_the_cpu():
        with refused("NaN patterns .* leave out for_fsdp1=True"):
            sharded(for_fsdp1=True)(batch(torch.bfloat16))
        for cure in {}, {"for_fsdp1": True, "storage_dtype": torch.float32}:
            assert_matches(sharded(**cure), model(QLORA, dtype=torch.bfloat16), torch.bfloat16)


def bytes_arrive_whole_before_torch_2_13(folder):
    """There they are held as floats, under the key that `for_fsdp1` gives."""
    bfloat16 = torch.bfloat16
    keys = list(shardable.prepare_(model(QLORA, dtype=bfloat16), for_fsdp1=True).state_dict())
    alone = init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("replicate", "shard"))
    as_before = mock.patch.object(prepare, "FSDP2_TAKES_BYTES", False)
    with mock.patch("torch._foreach_copy_", _copy_as_cuda_does), as_before:
        for grid in mesh(), alone:
            for dtype in bfloat16, torch.float32:
                built = shardable.prepare_(model(QLORA, dtype=bfloat16), storage_dtype=dtype)
                assert (list(built.state_dict()) == keys) == (dtype == bfloat16)
                policy = fsdp.MixedPrecisionPolicy(bfloat16)
                for unit in (*built, built):
                    fsdp.fully_shard(unit, mesh=grid, mp_policy=policy)
                assert_matches(built, model(QLORA, dtype=bfloat16), bfloat16)


def an_unaligned_layer_is_copied_on_the_stream_that_reads_it(folder):
    built = model("Parameters", dtype=torch.bfloat16)
    built[0].odd = torch.nn.Parameter(built[0].norm.bias[:1].clone(), requires_grad=False)
    policy = shardable.wrap_policy(shardable.prepare_(built, for_fsdp1=True), list(built))
    sharded = fsdp1(built, auto_wrap_policy=policy, use_orig_params=False)
    current_stream, streams = torch.get_device_module(DEVICE).current_stream, []

    def copy(*arguments, aligned_copy=views._aligned_copy):
        streams.append(current_stream())
        return aligned_copy(*arguments)

    with mock.patch.object(views, "_aligned_copy", copy):
        output_and_gradient(sharded, batch(torch.bfloat16))
    assert streams == [current_stream()]


def _zero(built):
    for parameter in built.parameters():
        parameter.zero_()


def _empty(built):
    with mock.patch("torch.empty_like", torch.zeros_like):
        built.to_empty(device=DEVICE)


def _cast(built):
    cast(cast(built, torch.float64), torch.float32)


def damage_is_noticed_after_use(generation, folder):
    for damage in {"fsdp1": [_zero], "fsdp2": [_zero, _empty], None: [_zero, _empty, _cast]}[
        generation
    ]:
        built = shardable.prepare_(model("Buffers"), for_fsdp1=True)
        if generation == "fsdp1":
            built = shard(built, generation)
        elif generation == "fsdp2":
            for unit in (*built, built):
                fsdp.fully_shard(unit, mesh=mesh())
        with _off_the_cpu(), torch.no_grad():
            built(batch())
            shardable.full_state_dict(built)
            built(batch())
            damage(built)
            with refused("no longer holds its bytes"):
                built(batch())


def the_host_waits_for_a_header_only_once(generation, folder):
    with _off_the_cpu(), mock.patch.object(location, "header_of", wraps=location.header_of) as read:
        sharded = shard(model(NF4), generation)
        assert_matches(sharded, model(NF4))
        reads = read.call_count
        assert_matches(sharded, model(NF4))
        assert read.call_count == reads > 0


def collectives_go_to_the_models_device(folder):
    """FSDP1 is told its device, and the process may never make that the current one."""
    built = fsdp1(shardable.prepare_(model(NF4), for_fsdp1=True).requires_grad_(False))
    with mock.patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as sent:
        shardable.load_full_state_dict_(built, model(NF4, seed=1).state_dict())
    assert {call.kwargs["device"].type for call in sent.call_args_list} == {DEVICE}
    assert_same(built(batch()), model(NF4, seed=1)(batch()))
    built.compute_device = torch.device("cuda", dist.get_rank())
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        assert ranks.Ranks(built).device == torch.device("cuda", dist.get_rank())


def rank_cases(world):
    if world == 3:
        return {}
    cases = {f"damage-{g}": partial(damage_is_noticed_after_use, g) for g in (*GENERATIONS, None)}
    cases |= {f"once-{g}": partial(the_host_waits_for_a_header_only_once, g) for g in GENERATIONS}
    others = [
        collectives_go_to_the_models_device,
        an_unaligned_layer_is_copied_on_the_stream_that_reads_it,
        bytes_arrive_whole_before_torch_2_13,  # last, since it patches FSDP2
    ]
    if torch.__version__ >= "2.13":
        others.insert(0, rewritten_nans_are_refused_with_the_cure)
    return cases | {case.__name__: case for case in others}
