"""The native tensor on real ranks, against the same `quantize_` call on the unsharded model."""

import copy
import gc
import io
import random
import weakref
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import on_ranks
from qfsdp_matrix.native import quantize_

RECIPES = [("int8", False), ("fp8", False), ("int8", True), ("fp8", True)]
FULL = StateDictOptions(full_state_dict=True)


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)
        self.recompute = False

    def branch(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        if self.recompute:
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


class Net(nn.Module):
    """A tied head, rows that do not divide by 3 or 4, and a layer with a single row."""

    def __init__(self, seed=0, width=10, hiddens=(20, 1), vocabulary=13):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, hidden) for hidden in hiddens))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


@cache
def mesh_of(*shape, names=None):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def shard(model, mesh=None, **options):
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh or mesh_of(dist.get_world_size()), **options)
    return model


def shard_with_tensor_parallel(model):
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return shard(model, mesh["dp"])


def batch(index):
    return torch.randint(13, (2, 3), generator=torch.Generator().manual_seed(index))


def pair(kind, training, order, shard_fn=shard, build=Net):
    """The sharded model and its reference."""
    model, reference = build(), build()
    quantize_(reference, kind, training=training)
    if order == "before":
        quantize_(model, kind, training=training)
    shard_fn(model)
    if order == "warm":
        model(batch(0)).sum().backward()
        model.zero_grad()
        with torch.no_grad():
            model(batch(0))
    if order != "before":
        quantize_(model, kind, training=training)
    return model, reference


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_bits(actual, expected):
    assert type(actual) is type(expected)
    assert actual.dtype == expected.dtype
    names = expected.__tensor_flatten__()[0] if hasattr(expected, "__tensor_flatten__") else []
    for name in names:
        assert torch.equal(getattr(actual, name), getattr(expected, name)), name
    assert torch.equal(actual, expected)


def assert_same_state(model, reference):
    state, expected = get_model_state_dict(model, options=FULL), reference.state_dict()
    assert state.keys() == expected.keys()
    for name, value in expected.items():
        assert_same_bits(state[name], value)


def assert_trains_alike(model, reference, index=None, count=None, tolerance=1e-5):
    """One backward pass, where this rank has batch `index` of `count`."""
    index = dist.get_rank() if index is None else index
    count = count or dist.get_world_size()
    model.zero_grad()
    reference.zero_grad()
    output = model(batch(index))
    output.square().mean().backward()
    for other in range(count):
        expected = reference(batch(other))
        (expected.square().mean() / count).backward()
        if other == index:
            assert (output - expected).norm() <= tolerance * expected.norm()
    for (name, param), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert param.requires_grad == twin.requires_grad, name
        if twin.requires_grad:
            assert (whole(param.grad) - twin.grad).norm() <= tolerance * twin.grad.norm(), name


def trains(folder, kind, training, order, shard_fn=shard):
    model, reference = pair(kind, training, order, shard_fn)
    assert_same_state(model, reference)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=True)
    for _ in range(2):
        assert_trains_alike(model, reference)
        before = whole(model.head.weight).dequantize()
        optimizer.step()
        assert torch.equal(before, whole(model.head.weight).dequantize()) != training
        reference.load_state_dict(get_model_state_dict(model, options=FULL))
    assert model.head.weight is model.embedding.weight
    state = get_optimizer_state_dict(model, optimizer, options=FULL)["state"]
    assert all(type(moments["exp_avg"]) is torch.Tensor for moments in state.values())
    with torch.no_grad():
        assert torch.equal(model(batch(9)), reference(batch(9)))
        assert not torch.allclose(model(batch(9)), Net()(batch(9)), atol=1e-4)


def mixed_precision(folder, kind, training, dtype):
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    model, reference = pair(kind, training, "warm", partial(shard, mp_policy=policy))
    reference.to(dtype)
    assert torch.equal(model(batch(0)), reference(batch(0)))
    assert_trains_alike(model, reference, tolerance=3e-2)


def recomputes(folder, kind, training):
    model, reference = pair(kind, training, "before")
    for block in model.blocks:
        block.recompute = True
    assert_trains_alike(model, reference)


def compiles(folder, kind, training):
    torch.compiler.reset()
    model, reference = pair(kind, training, "after", build=partial(Net, hiddens=(7,)))
    model.blocks[0].compile(backend="aot_eager")
    assert_trains_alike(model, reference)
    assert_trains_alike(model, reference)


def tensor_parallel(folder, kind, training, order):
    build = partial(Net, hiddens=(20, 8))
    model, reference = pair(kind, training, order, shard_with_tensor_parallel, build)
    assert_same_state(model, reference)
    assert_trains_alike(model, reference, dist.get_rank() // 2, 2)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    for shard_fn in (shard, shard_with_tensor_parallel):
        other, _ = pair(kind, training, order, shard_fn, partial(build, seed=1))
        assert_same_state(load(other, folder), reference)
    _, alone = pair(kind, training, order, build=partial(build, seed=1))
    dcp.load(alone.state_dict(), checkpoint_id=folder, no_dist=True)
    assert_same_state(alone, reference)


def load(model, folder, **options):
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder, **options)
    set_model_state_dict(model, state)
    return model


def reshards(folder, kind, training):
    """From shards of 2 to shards of 4, to shards of 1, and to no FSDP."""
    meshes = [mesh_of(*shape, names=("replicate", "shard")) for shape in ((2, 2), (1, 4), (4, 1))]
    model, reference = pair(kind, training, "after", partial(shard, mesh=meshes[0]))
    assert_trains_alike(model, reference)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    for mesh in meshes[1:]:
        other, alone = pair(kind, training, "before", partial(shard, mesh=mesh), partial(Net, 1))
        other(batch(0)).sum().backward()
        assert_same_state(load(other, folder), reference)
        assert_trains_alike(other, reference)
    assert_same_state(load(alone, folder, no_dist=True), reference)


def loads_from_rank0(folder, kind, training, order, materialize, dtype):
    reference = Net(hiddens=(20, 2)).to(dtype)
    reference.head.weight = nn.Parameter(reference.head.weight.detach().clone())
    with torch.device("meta"):
        model = Net(hiddens=(20, 2)).to(dtype)
        model.head = nn.Linear(10, 13, bias=False, dtype=dtype)
    quantize_(reference, kind, training=training)
    steps = [partial(quantize_, kind=kind, training=training), shard]
    for step in steps if order == "before" else reversed(steps):
        step(model)
    if materialize:
        model.to_empty(device="cpu")
    state = reference.state_dict() if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    assert_same_state(model, reference)
    assert torch.equal(model(batch(0)), reference(batch(0)))


def random_shapes(folder):
    """Property: for any shape, both orders and DTensor hold the bits of the unsharded weight."""
    mesh, chooser = mesh_of(dist.get_world_size()), random.Random(dist.get_world_size())
    for seed in range(16):
        kind, training = RECIPES[seed % 4]
        shape = [chooser.randint(1, 9) for _ in range(chooser.choice([2, 3]))]
        torch.manual_seed(seed)
        reference = nn.Linear(1, 1, bias=False)
        reference.weight = nn.Parameter(torch.randn(shape) * torch.rand(*shape[:-1], 1) ** 4)
        before, after = copy.deepcopy(reference), copy.deepcopy(reference)
        fully_shard(after, mesh=mesh)
        for layer in (reference, before, after):
            quantize_(layer, kind, training=training)
        fully_shard(before, mesh=mesh)
        weight = reference.weight.detach()
        for layer in (before, after):
            assert_same_bits(whole(layer.weight), weight)
            layer.unshard()
            assert_same_bits(layer.weight.detach(), weight.quantized())
        for placement in (Shard(0), Replicate()):
            source = weight if dist.get_rank() == 0 else weight.new_zeros(shape)
            assert_same_bits(distribute_tensor(source, mesh, [placement]).full_tensor(), weight)


def no_tokens(folder):
    for kind, training in RECIPES:
        expert = fully_shard(nn.Linear(6, 5), mesh=mesh_of(dist.get_world_size()))
        quantize_(expert, kind, training=training)
        x = torch.ones(2 * dist.get_rank(), 6, requires_grad=True)
        expert(x).sum().backward()
        assert x.grad.shape == x.shape
        assert torch.equal(whole(expert.bias.grad), torch.full((5,), dist.get_world_size() - 1.0))


def frees_floats_and_gathers_bytes(folder):
    world = dist.get_world_size()
    for training in (False, True):
        layer = nn.Linear(64, 8 * world + 1, bias=False)
        fully_shard(layer, mesh=mesh_of(world), reshard_after_forward=False)
        floats = [weakref.ref(layer.weight.to_local().untyped_storage())]
        with torch.no_grad():
            layer(torch.ones(1, 64))
        floats.append(weakref.ref(layer.weight.untyped_storage()))
        quantize_(layer, "int8", training=training)
        gc.collect()
        assert floats[1]() is None
        assert training or floats[0]() is None
        with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
            layer(torch.ones(1, 64))
        (collective,) = [e for e in profile.events() if e.name.startswith("c10d::")]
        assert collective.input_shapes[1] == [9 * (64 + 4)]
        gathered = layer.weight
        layer.reshard()
        assert gathered.codes.untyped_storage().nbytes() == 0


def sharded_state_loads_with_weights_only(folder):
    model, reference = pair("fp8", False, "after")
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    other, _ = pair("fp8", False, "before", build=partial(Net, 1))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_state(other, reference)
    other, _ = pair("fp8", False, "before", build=partial(Net, 1))
    set_model_state_dict(other, reference.state_dict(), options=FULL)
    assert_same_state(other, reference)


def fsdp2_refusals(folder):
    model = Net()
    model.blocks[0].down.weight.data[-1, 0] = float("nan")  # on the last rank only
    with pytest.raises(ValueError, match=r"blocks\.0\.down\.weight.*NaN"):
        quantize_(shard(model), "int8")
    assert type(model.blocks[0].up.weight.to_local()) is torch.Tensor
    with pytest.raises(NotImplementedError, match=r"FSDP2 unit is not supported.*filter_fn"):
        quantize_(model.blocks[0].up, "int8")
    with pytest.raises(NotImplementedError, match="Packing for FSDP1 is not supported"):
        quantize_(model, "int8", for_fsdp1=True)
    by_columns = partial(fully_shard, mesh=mesh_of(2), shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(NotImplementedError, match=r"FSDP2.*not supported.*Shard\(0\)"):
        quantize_(by_columns(nn.Linear(4, 4, bias=False)), "int8")
    layer = nn.Linear(4, 4, bias=False)
    quantize_(layer, "int8")
    with pytest.raises(NotImplementedError, match=r"FSDP2.*not supported.*Shard\(0\)"):
        by_columns(layer)(torch.ones(1, 4))


def wrap_fsdp1(model, **options):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block]), **options
    )


def fsdp1(folder, kind, dtype, use_orig_params):
    model, other, reference = (Net(seed).to(dtype) for seed in (0, 1, 0))
    quantize_(reference, kind)
    for net in (model, other):
        quantize_(net, kind, for_fsdp1=True)
        if not use_orig_params:
            net.requires_grad_(False)
    model, other = (wrap_fsdp1(net, use_orig_params=use_orig_params) for net in (model, other))
    assert torch.equal(model(batch(0)), reference(batch(0)))
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    with torch.no_grad():
        assert torch.equal(load(other, folder)(batch(0)), reference(batch(0)))
    if use_orig_params:
        for net in (other, reference):
            net(batch(0)).square().mean().backward()
            torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1).step()
        assert not torch.equal(other(batch(1)), model(batch(1)))
        torch.testing.assert_close(other(batch(1)), reference(batch(1)))


def fsdp1_refusals(folder):
    way_out = r"(?s)(?=.*not supported)(?=.*FSDP1)(?=.*fully_shard)"
    for use_orig_params in (True, False):
        model = wrap_fsdp1(Net(), use_orig_params=use_orig_params)
        for target in (model, model.module.head):
            with pytest.raises(NotImplementedError, match=way_out):
                quantize_(target, "int8", for_fsdp1=True)
    for training in (True, False):
        layer = nn.Linear(4, 4)
        quantize_(layer, "int8", training=training)
        with pytest.raises(NotImplementedError, match=way_out):
            wrap_fsdp1(layer, use_orig_params=True)
    layer = nn.Linear(4, 4)
    quantize_(layer, "int8", for_fsdp1=True)
    with pytest.raises(NotImplementedError, match=way_out):
        parallelize_module(layer, mesh_of(2), ColwiseParallel())(torch.ones(1, 4))
    for own, cast in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)):
        model = Net().to(own)
        quantize_(model, "fp8", for_fsdp1=True)
        policy = MixedPrecision(param_dtype=cast)
        with pytest.raises(NotImplementedError, match=way_out):
            wrap_fsdp1(model, use_orig_params=True, mixed_precision=policy)(batch(0))


def rank_cases(world):
    cases = {}

    def add(case, *arguments, **options):
        name = "-".join([case.__name__, *map(str, arguments), *options]).replace("torch.", "")
        cases[name] = lambda folder: case(folder, *arguments, **options)

    add(random_shapes)
    for index, recipe in enumerate(RECIPES):
        order = ("before", "after")[index in (1, 2)]
        if world == 1:
            add(trains, *recipe, "warm")
        if world == 2:
            add(mixed_precision, *recipe, (torch.bfloat16, torch.float16)[index in (1, 2)])
            add(recomputes, *recipe)
            offload = partial(shard, offload_policy=CPUOffloadPolicy(pin_memory=False))
            add(trains, *recipe, order, shard_fn=offload)
        if world == 3:
            for each in ("before", "after", "warm"):
                add(trains, *recipe, each)
            add(loads_from_rank0, *recipe, order, True, torch.float32)
            add(loads_from_rank0, *recipe, order, False, torch.bfloat16)
        if world == 4:
            add(tensor_parallel, *recipe, order)
            if order == "before":
                add(reshards, *recipe)
    if world == 2:
        add(compiles, "int8", False)
        add(compiles, "fp8", True)
        add(no_tokens)
        add(fsdp2_refusals)
        add(fsdp1, "int8", torch.float32, True)
        add(fsdp1, "fp8", torch.bfloat16, True)
        add(fsdp1_refusals)
    if world == 3:
        add(frees_floats_and_gathers_bytes)
        add(sharded_state_loads_with_weights_only)
        add(fsdp1, "int8", torch.bfloat16, False)
        add(fsdp1, "fp8", torch.float32, False)
    return cases


@pytest.mark.parametrize("worlds", [[2, 3], pytest.param([1, 4], marks=pytest.mark.slow)], ids=str)
def test_on_ranks(worlds, tmp_path):
    check = on_ranks.run([__name__], worlds, tmp_path)
    for world in worlds:
        for case in rank_cases(world):
            check(__name__, world, case)
