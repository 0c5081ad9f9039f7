"""A `Trainer` job's whole life on two ranks: training, resuming and every way to save.

`nox -s pins` runs these with the releases that other trainers pin.
"""

import contextlib
import io
import os
import shutil
from functools import partial

import plain_process
import pytest
import torch
import torch.distributed as dist
from shardable_models import assert_same

import fsdp_on_cpu
from on_ranks import DEVICE
from qfsdp_matrix import shardable

FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
STEPS = 4


def preload():
    global hf
    import shardable_transformers as hf

    hf.transformers.Trainer, hf.transformers.LlamaForCausalLM  # noqa: B018  (they load lazily)


def _trainer(model, version, kind, folder, flat=False, **options):
    from accelerate.state import AcceleratorState, GradientState

    rank = str(dist.get_rank())
    local_rank = rank if DEVICE == "cpu" else str(torch.cuda.current_device())
    os.environ.update(RANK=rank, LOCAL_RANK=local_rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    if DEVICE == "cpu":
        fsdp_on_cpu.install()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 1,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": DEVICE == "cpu",
        "fsdp": "full_shard auto_wrap",
        "fsdp_config": {
            "version": version,
            "sync_module_states": False,
            "use_orig_params": not flat,
        },
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "report_to": "none",
    }
    arguments = hf.transformers.TrainingArguments(str(folder), **settings | options)
    labels = hf.TOKENS[0].clone()
    labels[0] = -100  # nothing predicts it, and transformers 5.6 would count it in the mean
    examples = [{"input_ids": hf.TOKENS[0], "labels": labels}] * 8
    trainer = hf.transformers.Trainer(
        model, arguments, train_dataset=examples, eval_dataset=examples
    )
    trainer.remove_callback(hf.transformers.PrinterCallback)
    plugin = trainer.accelerator.state.fsdp_plugin
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type(kind)
    if version == 1 and DEVICE == "cpu":
        plugin.optim_state_dict_config.offload_to_cpu = False  # as in fsdp_on_cpu
        plugin.state_dict_config.offload_to_cpu = False
    return trainer


def _losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _prepared(folder, **options):
    path, config = hf.checkpoint(folder.parent), hf.config("nf4")
    return shardable.from_pretrained(hf.AUTO, path, quantization_config=config, **options)


def _quantized_base(folder):
    """Its folder, as the library alone writes it."""
    path = folder.parent / "nf4"
    if dist.get_rank() == 0 and not path.exists():
        hf.load(hf.checkpoint(folder.parent), "nf4").save_pretrained(path)
    dist.barrier()
    return path


def resumes_and_saves(version, kind, folder, flat=False, **lora):
    def job(name):
        return _trainer(hf.adapted(_prepared(folder), **lora), version, kind, folder / name, flat)

    whole, resumed = job("whole"), job("resumed")
    whole.train()
    assert _losses(whole)[-1] < _losses(whole)[0]
    checkpoint = folder / "whole/checkpoint-2"
    saved = sum(p.stat().st_size for p in checkpoint.rglob("*") if "model_fsdp" in str(p))
    assert saved < 60_000  # the base model has three times that
    resumed.train(str(checkpoint))
    assert _losses(resumed) == _losses(whole)
    expected = hf.logits(resumed.model)
    assert_same(hf.logits(whole.model), expected)

    resumed.save_model(str(folder / "adapter"))
    plain_process.expect(folder / "adapter", expected, base=_quantized_base(folder))
    shardable.save_pretrained(resumed.model, folder / "both")
    plain_process.expect(folder / "both/adapter", expected, base=folder / "both")
    shardable.save_pretrained(resumed.model, folder / "merged", merge=True)
    with pytest.raises(ValueError, match="holds a merged model"):
        resumed.save_model(str(folder / "merged"))
    plain_process.expect(folder / "merged", expected, tolerance=1e-4)


def loads_the_best_model(version, folder):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    # The higher loss is the better here, so that the best is not the last.
    best = _trainer(
        hf.adapted(_prepared(folder)), version, FULL, folder, greater_is_better=True, **evaluating
    )
    best.train()
    assert best.state.best_model_checkpoint.endswith("checkpoint-2")
    assert best.evaluate()["eval_loss"] == best.state.best_metric


def what_trains_beside_the_adapters_is_resumed(version, folder):
    def job(name, **lora):
        model = hf.adapted(_prepared(folder), **lora)
        model.get_base_model().model.norm.requires_grad_(True)
        return _trainer(model, version, FULL, folder / name)

    whole, resumed = job("whole"), job("resumed")
    whole.train()
    resumed.train(str(folder / "whole/checkpoint-2"))
    assert _losses(resumed) == _losses(whole)
    with pytest.raises(ValueError, match=r"no values for 4 of the trained .*k_proj"):
        other = job("other", target_modules=["q_proj", "k_proj", "v_proj"])
        other.train(str(folder / "whole/checkpoint-2"))


def accelerate_saves_the_librarys_format(version, folder):
    accelerator = _trainer(hf.adapted(_prepared(folder)), version, SHARDED, folder).accelerator
    base, model = _quantized_base(folder), _prepared(folder)
    model = accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]
    accelerator.save_model(model, folder)
    if dist.get_rank() == 0:
        shutil.copy(base / "config.json", folder)
    plain_process.expect(folder, hf.logits(model))


def kbit_training_keeps_the_bytes(bf16, folder):
    def made_ready(model):
        return hf.adapted(hf.peft.prepare_model_for_kbit_training(model, False))

    path, options = hf.checkpoint(folder.parent), {"dtype": torch.bfloat16}
    reference = made_ready(hf.load(path, "nf4", **options))
    model = made_ready(_prepared(folder, for_fsdp1=True, **options))
    trainer = _trainer(model, 1, FULL, folder, bf16=bf16, max_steps=2, save_strategy="no")
    trainer.train()
    first_loss = hf.train(reference, 1)[0]
    expected = pytest.approx(first_loss, rel=0.02 if bf16 else 1e-4)
    assert _losses(trainer)[0] == expected, (_losses(trainer), first_loss)
    assert _losses(trainer)[1] < _losses(trainer)[0]


# With `enable`, and no other call of ours.


@contextlib.contextmanager
def enabled(says):
    with contextlib.redirect_stderr(io.StringIO()) as errors, shardable.enable():
        yield
    lines = [line for line in errors.getvalue().splitlines() if "qfsdp-matrix fix" in line]
    assert len(set(lines)) == (dist.get_rank() == 0) and all(says in line for line in lines), lines


def an_unedited_job_shards_and_resumes(quantization, version, folder, says, **options):
    def job(name):
        model = hf.load(hf.checkpoint(folder.parent), quantization, dtype=torch.bfloat16)
        model = hf.adapted(model, autocast=False)
        return _trainer(model, version, FULL, folder / name, bf16=True, **options)

    with enabled(says):
        whole, resumed = job("whole"), job("resumed")
        whole.train()
        resumed.train(str(folder / "whole/checkpoint-2"))
    assert _losses(resumed) == _losses(whole)
    assert _losses(whole)[-1] < _losses(whole)[0]
    assert any(path.endswith(".shardable") for path, _ in whole.model.named_modules()) == bool(
        quantization
    )


def a_job_from_before_goes_on_with_its_dtypes(folder):
    def job(name):
        model = hf.load(hf.checkpoint(folder.parent), "nf4", dtype=torch.bfloat16)
        return _trainer(hf.adapted(model, autocast=False), 2, SHARDED, folder / name, bf16=True)

    def dtypes(trainer):
        return {p.dtype for p in trainer.model.parameters() if p.requires_grad}

    before = job("before")
    before.train()
    with enabled("prepared 14 Linear4bit layers"):
        resumed = job("resumed")
        resumed.train(str(folder / "before/checkpoint-2"))
    assert _losses(resumed) == _losses(before)
    assert dtypes(resumed) == dtypes(before)


def a_whole_checkpoint_from_before_is_refused_without_its_scales(folder):
    def job():
        model = hf.adapted(hf.load(hf.checkpoint(folder.parent), "nf4", storage=torch.float32))
        trainer = _trainer(model, 2, SHARDED, folder, max_steps=1, save_strategy="no")
        trainer.train()
        return trainer.accelerator

    job().save_state(folder / "state")
    with enabled("prepared"), pytest.raises(ValueError, match=r"not prepared for sharding.*absmax"):
        job().load_state(folder / "state")


def rank_cases(world):
    if world != 2:
        return {}
    cases = {
        "resumes-fsdp1-full": partial(resumes_and_saves, 1, FULL),
        "resumes-fsdp2-sharded": partial(resumes_and_saves, 2, SHARDED, use_dora=True),
        "best-fsdp1": partial(loads_the_best_model, 1),
        "accelerate-fsdp2": partial(accelerate_saves_the_librarys_format, 2),
        "kbit-bf16": partial(kbit_training_keeps_the_bytes, True),
        "unedited-int8-fsdp1": partial(
            an_unedited_job_shards_and_resumes, "int8", 1, says="prepared 14 Linear8bitLt layers"
        ),
        "from-before": a_job_from_before_goes_on_with_its_dtypes,
    }
    if os.environ.get("ALL_STORIES"):
        head = {"modules_to_save": ["norm"]}
        cases |= {
            "resumes-fsdp1-sharded": partial(resumes_and_saves, 1, SHARDED),
            "resumes-fsdp1-flat": partial(resumes_and_saves, 1, FULL, flat=True, **head),
            "resumes-fsdp2-full": partial(resumes_and_saves, 2, FULL, **head),
            "best-fsdp2": partial(loads_the_best_model, 2),
            "beside-fsdp1": partial(what_trains_beside_the_adapters_is_resumed, 1),
            "beside-fsdp2": partial(what_trains_beside_the_adapters_is_resumed, 2),
            "accelerate-fsdp1": partial(accelerate_saves_the_librarys_format, 1),
            "kbit": partial(kbit_training_keeps_the_bytes, False),
            "unedited-float-fsdp1": partial(
                an_unedited_job_shards_and_resumes, None, 1, says="resume the adapters"
            ),
            "unedited-nf4-fsdp2": partial(
                an_unedited_job_shards_and_resumes, "nf4", 2, says="prepared 14 Linear4bit"
            ),
            "whole-from-before": a_whole_checkpoint_from_before_is_refused_without_its_scales,
        }
    return cases
