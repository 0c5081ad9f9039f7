"""`Trainer` jobs that save and resume, and models that transformers loads quantized."""

from functools import partial

import torch
import torch.distributed as dist
from audit_cases import assert_judged  # which puts the next two within reach

import shardable_story_cases as stories  # isort: skip


def preload():
    global hf
    stories.preload()
    hf = stories.hf


def _trainer(version, kind, folder, quantization=None, **options):
    model = hf.adapted(hf.load(hf.checkpoint(folder.parent), quantization, storage=torch.float32))
    trainer = stories._trainer(model, version, kind, folder, **options)
    rows = torch.randint(64, (8, 8), generator=torch.Generator().manual_seed(0))
    trainer.train_dataset = [{"input_ids": row, "labels": row} for row in rows]
    return trainer


def resumes(version, kind, expected, folder):
    _trainer(version, kind, folder).train()

    def job():
        _trainer(version, kind, folder, max_steps=6, save_strategy="no").train(
            f"{folder}/checkpoint-2"
        )

    assert_judged(job, {"resumed": expected}, folder)


def saves(kind, quantization, expected, folder):
    def job():
        trainer = _trainer(2, kind, folder, quantization)
        trainer.train()
        trainer.save_model(str(folder / "adapter"))

    assert_judged(job, expected, folder)


def prepares_its_optimizer_apart(folder):
    def job():
        trainer = _trainer(1, stories.FULL, folder)
        model = trainer.accelerator.prepare(trainer.model)
        optimizer = trainer.accelerator.prepare_optimizer(torch.optim.AdamW(model.parameters()))
        for example in trainer.train_dataset[dist.get_rank() :: 2]:
            tokens = example["input_ids"][None].to(trainer.args.device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_judged(job, {"resumed": "n/a"}, folder)


def dequantized_as_it_loads(folder):
    """As transformers does with a block-FP8 checkpoint where it has no kernel for it."""
    from safetensors.torch import load_file, save_file

    source, path = hf.checkpoint(folder.parent), folder / f"fp8-{dist.get_rank()}"
    config = hf.transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    config.save_pretrained(path)
    state = load_file(source / "model.safetensors")
    for key in [key for key in state if key.endswith("proj.weight")]:
        state[f"{key}_scale_inv"] = torch.ones([size // 64 for size in state[key].shape])
        state[key] = state[key].to(torch.float8_e4m3fn)
    save_file(state, path / "model.safetensors")

    def job():
        dequantize = hf.transformers.FineGrainedFP8Config(dequantize=True)
        model = hf.adapted(hf.load(path, quantization_config=dequantize))
        stories._trainer(model, 2, stories.FULL, folder, save_strategy="no").train()

    assert_judged(job, {"quantized": "fail", "learns": "warn"}, folder)


def rank_cases(world):
    if world != 2:
        return {}
    full, sharded = stories.FULL, stories.SHARDED
    return {
        "resumes-fsdp1": partial(resumes, 1, full, "fail"),
        "resumes-fsdp2": partial(resumes, 2, sharded, "pass"),
        "saves-nothing": partial(saves, sharded, None, {"saved": "fail"}),
        "saves-the-adapter": partial(saves, full, "nf4", {"saved": "warn"}),
        "optimizer-apart": prepares_its_optimizer_apart,
        "dequantized": dequantized_as_it_loads,
    }
