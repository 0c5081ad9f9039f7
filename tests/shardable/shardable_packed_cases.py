"""Published checkpoints under `enable`, on real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from shardable_models import assert_same
from shardable_published import AUTO, dequantized, publish
from shardable_sharding import GENERATIONS, fsdp1, mesh
from shardable_transformers import TOKENS, adapted, checkpoint, load, logits, sharded, train
from torch.distributed import fsdp

from on_ranks import device
from qfsdp_matrix import shardable

ON_EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def preload():
    import compressed_tensors.compressors  # noqa: F401


def _under_fix(path, generation, adapt):
    """The job's own lines, which know nothing of this package."""
    with shardable.enable():
        model = adapt(AUTO.from_pretrained(path, dtype=torch.float32, device_map=device()))
        blocks = [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]
        if generation == "fsdp1":
            return fsdp1(model, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(blocks[0])}))
        for unit in (*blocks, model):
            fsdp.fully_shard(unit, mesh=mesh())
        return model


def trains_and_merges(kind, generation, options, folder):
    path = publish(folder.parent, kind)
    model = _under_fix(path, generation, partial(adapted, **options))
    floats = adapted(dequantized(path, dtype=torch.float32), **options)
    assert train(model, 3) == pytest.approx(train(floats, 3), rel=1e-5)
    shardable.save_pretrained(model, folder, merge=True)
    merged = AUTO.from_pretrained(folder, device_map=device())
    torch.testing.assert_close(logits(merged), logits(floats), atol=1e-3, rtol=0)


def a_full_fine_tune_is_stopped(generation, folder):
    model = _under_fix(publish(folder.parent, "W4A16"), generation, lambda model: model)
    with pytest.raises(NotImplementedError, match="full fine-tune"):
        model.train()(TOKENS.to(device()))


def torchao_keeps_no_dequantized_weight(generation, folder):
    def saved_by(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, id):
            model.train()(TOKENS.to(device()), use_cache=False)
        return {tuple(sorted(shape)) for shape in shapes}

    path, of_the_mlp = checkpoint(folder.parent), (64, 128)
    ours, theirs = (adapted(load(path, "torchao")) for _ in range(2))
    ours = sharded(ours, generation)
    assert_same(logits(ours), logits(theirs))
    assert train(ours) == pytest.approx(train(theirs), rel=1e-6)
    assert of_the_mlp in saved_by(theirs) - saved_by(ours)
    dist.barrier()


def rank_cases(world):
    if world != 2:
        return {}
    cases = {}
    for generation in GENERATIONS:
        for kind in "W4A16", "fp8+experts", "mxfp4":
            cases[f"packed/{kind}/{generation}"] = partial(trains_and_merges, kind, generation, {})
        for case in a_full_fine_tune_is_stopped, torchao_keeps_no_dequantized_weight:
            cases[f"{case.__name__}/{generation}"] = partial(case, generation)
    cases["packed/adapted_experts"] = partial(trains_and_merges, "mxfp4", "fsdp2", ON_EXPERTS)
    return cases
