"""A transformers model on real ranks, from loading to saving."""

import gc
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from shardable_fsdp_cases import refused
from shardable_models import assert_same
from shardable_sharding import GENERATIONS

from on_ranks import device
from qfsdp_matrix import shardable


def preload():
    global hf
    import shardable_transformers as hf

    hf.transformers.Trainer, hf.transformers.LlamaForCausalLM  # noqa: B018  (they load lazily)


def _loaded(path, kind, generation, **options):
    options |= {"quantization_config": hf.config(kind), "for_fsdp1": generation == "fsdp1"}
    return shardable.from_pretrained(hf.AUTO, path, **options)


def dora_trains_and_is_saved(kind, generation, folder, **sharding):
    path = hf.checkpoint(folder.parent)
    reference = hf.adapted(hf.load(path, kind), use_dora=True)
    inner = hf.adapted(_loaded(path, kind, generation), use_dora=True)
    model = hf.sharded(inner, generation, **sharding)
    assert hf.train(model) == hf.train(reference)
    expected = hf.logits(reference)
    assert_same(hf.logits(model), expected)

    floats = dict(shardable.float_weights(shardable.prepare_(reference)))
    for name, tensor in shardable.float_weights(model):
        assert_same(tensor, floats.pop(name))
    assert not floats
    shardable.save_pretrained(inner, folder / "base")
    assert_same(hf.logits(hf.load(folder / "base")), hf.logits(hf.load(path, kind)))
    shardable.save_pretrained(model, folder / "merged", merge=True)
    torch.testing.assert_close(hf.logits(hf.load(folder / "merged")), expected, atol=1e-4, rtol=0)
    assert hf.train(model) == hf.train(reference)


def _adapters(model):
    """peft nests a module's two wrappers in another order if the parameters are parametrized."""
    wrappers = [module for module in model.modules() if hasattr(module, "lora_A")]
    wrappers.sort(key=lambda wrapper: getattr(wrapper, "parameter_name", ""))
    return [side.default.weight for each in wrappers for side in (each.lora_A, each.lora_B)]


def experts_train(generation, folder):
    """peft alone goes wrong on 4-bit experts, so the reference has their dequantized values."""
    path = hf.checkpoint(folder.parent, "moe")
    reference, quantized = hf.load(path, "nf4"), hf.load(path, "nf4", experts=True)
    for key in hf.EXPERTS:
        module, _, name = key.rpartition(".")
        reference.get_parameter(key).data = getattr(quantized.get_submodule(module), name)
    reference = hf.adapted(reference, target_parameters=hf.EXPERTS)
    model = _loaded(path, "nf4", generation, quantize_experts=True)
    model = hf.adapted(model, target_parameters=hf.EXPERTS)
    for ours, theirs in zip(_adapters(model), _adapters(reference), strict=True):
        ours.data = theirs.data.clone()
    model = hf.sharded(model, generation)
    assert hf.train(model, 3) == hf.train(reference, 3)
    with refused("Saving .*experts"):
        shardable.save_pretrained(model, folder)
    shardable.save_pretrained(model, folder, merge=True)
    torch.testing.assert_close(hf.logits(hf.load(folder)), hf.logits(reference), atol=1e-4, rtol=0)


def the_usual_ways_to_save_are_right_or_loud(kind, generation, folder):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    path = hf.checkpoint(folder.parent)
    inner, expected = _loaded(path, kind, generation), hf.logits(hf.load(path, kind))
    model = hf.sharded(inner, generation)
    with refused(r"Call shardable\.save_pretrained"):
        inner.save_pretrained(folder)
    if kind == "nf4":
        with refused("merge=True"):
            inner.dequantize()
    assert not folder.exists()
    own = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    for name, state in {"own": own, "full": shardable.full_state_dict(model)}.items():
        inner.save_pretrained(folder / name, state_dict=state)
        dist.barrier()
        assert_same(hf.logits(hf.load(folder / name)), expected)

    other = hf.sharded(_loaded(hf.checkpoint(folder.parent, seed=1), kind, generation), generation)
    del own["lm_head.weight"]  # a file has tied weights once
    shardable.load_full_state_dict_(other, own)
    assert_same(hf.logits(other), expected)


def the_ranks_share_one_copy_with_no_collective(folder):
    """They load one after the other, as inside `main_process_first()`."""

    def load_in_turn(seed):
        path = hf.checkpoint(folder.parent, seed=seed)
        if dist.get_rank():
            dist.barrier()
        model = _loaded(path, "nf4", "fsdp2", offload_folder=folder)
        if not dist.get_rank():
            dist.barrier()
        return model, hf.logits(hf.load(path, "nf4"))

    def files_in_use():
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, hf.offloaded(folder))
        return {inode: size for files in everyones for inode, size in files.items()}

    model, expected = load_in_turn(seed=0)
    (size,) = files_in_use().values()
    packed = [p for name, p in model.named_parameters() if ".shardable." in name]
    assert size <= sum(-(-p.nbytes // 4096) * 4096 for p in packed)  # so each is written once
    if dist.get_rank() == 0:
        packed[0].data.zero_()
    dist.barrier()
    if dist.get_rank() == 1:
        assert_same(hf.logits(model.to(device())), expected)

    differing, expected = load_in_turn(seed=1 + dist.get_rank())
    assert_same(hf.logits(differing.to(device())), expected)
    assert len(files_in_use()) == 3
    del model, packed, differing
    gc.collect()
    assert files_in_use() == {}


def an_error_on_one_rank_is_raised_on_all(folder):
    path = hf.checkpoint(folder.parent)
    model = hf.sharded(_loaded(path, "nf4", "fsdp2"), "fsdp2")
    full = mock.patch("safetensors.torch.save_file", side_effect=OSError("the disk is full"))
    with full, pytest.raises(OSError, match="the disk is full"):
        shardable.save_pretrained(model, folder)
    dist.barrier()
    assert not folder.exists()
    assert_same(hf.logits(model), hf.logits(hf.load(path, "nf4")))


def _trainer(model, generation, folder):
    from accelerate.state import AcceleratorState, GradientState

    from qfsdp_cases.stacks import accelerate_on_cpu

    class Trainer(hf.transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            if generation:
                plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
                accelerate_on_cpu.use_fsdp(self.accelerator, plugin)
                self.is_fsdp_enabled = True

    from accelerate import FullyShardedDataParallelPlugin

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    config = {"version": int(generation[-1]), "sync_module_states": False}
    if generation == "fsdp2":
        config = {"version": 2, "cpu_ram_efficient_loading": True}
    arguments = hf.transformers.TrainingArguments(
        folder, max_steps=2, per_device_train_batch_size=1, learning_rate=0.1, optim="sgd",
        lr_scheduler_type="constant", max_grad_norm=0, use_cpu=True, fsdp=True, fsdp_config=config,
        save_strategy="no", disable_tqdm=True, remove_unused_columns=False,
    )  # fmt: skip
    examples = [{"input_ids": hf.TOKENS[0], "labels": hf.TOKENS[0]}] * 4
    return Trainer(model, arguments, train_dataset=examples)


def trainer_trains_and_the_model_is_saved(generation, folder):
    from qfsdp_cases.stacks import accelerate_on_cpu

    path, rank = hf.checkpoint(folder.parent), str(dist.get_rank())
    reference = hf.adapted(hf.load(path, "nf4"))
    hf.train(reference)
    model = hf.adapted(_loaded(path, "nf4", generation))
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, launched | accelerate_on_cpu.VARIABLES):
        _trainer(model, generation, folder).train()
    with refused("while its bytes are sharded"):
        model.base_model.model.model.layers[0].mlp.up_proj.weight.data.clone()
    shardable.save_pretrained(model, folder / "merged", merge=True)
    merged = hf.load(folder / "merged")
    torch.testing.assert_close(hf.logits(merged), hf.logits(reference), atol=1e-4, rtol=0)


def rank_cases(world):
    if world == 3:
        return {}
    cases = {
        "dora-nf4-fsdp2": partial(dora_trains_and_is_saved, "nf4", "fsdp2"),
        "dora-torchao-fsdp2": partial(dora_trains_and_is_saved, "torchao", "fsdp2"),
        "dora-nf4-fsdp1": partial(dora_trains_and_is_saved, "nf4", "fsdp1", only_blocks=True),
        "dora-torchao-flat": partial(
            dora_trains_and_is_saved, "torchao", "fsdp1", use_orig_params=False
        ),
        "usual-nf4-fsdp1": partial(the_usual_ways_to_save_are_right_or_loud, "nf4", "fsdp1"),
        "usual-torchao-fsdp2": partial(
            the_usual_ways_to_save_are_right_or_loud, "torchao", "fsdp2"
        ),
        "one-copy": the_ranks_share_one_copy_with_no_collective,
        "errors": an_error_on_one_rank_is_raised_on_all,
    }
    for case in experts_train, trainer_trains_and_the_model_is_saved:
        cases |= {f"{case.__name__}-{g}": partial(case, g) for g in GENERATIONS}
    return cases
