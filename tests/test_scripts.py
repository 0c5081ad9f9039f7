"""Runs the whole programs that `recommend` prints, on real ranks."""

import contextlib
import io
import os
import sys
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import on_ranks
from qfsdp_cases.kit.verdict import distance
from qfsdp_matrix.report.answers import scripts

WORDS = ["<unk>", *(f"w{number}" for number in range(63))]
PROMPT = "w1 w2 w3"
EVERY = list(product(scripts.ARGUMENTS, ("lora", "inference"), ("fsdp2", "fsdp1")))
QUICK = [
    ("bitsandbytes/nf4", "lora", "fsdp2"),
    ("bitsandbytes/nf4", "lora", "fsdp1"),
    ("torchao/int8_weight_only", "inference", "fsdp2"),
]


def preload():
    global peft, transformers
    import peft
    import transformers

    transformers.Trainer, transformers.LlamaForCausalLM  # noqa: B018  (they load lazily)


def small_model(folder):
    import tokenizers

    if dist.get_rank() == 0 and not folder.exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        (folder / "texts").write_text(f"{PROMPT} w4\n\n" * 4)
    dist.barrier()
    return folder


@contextlib.contextmanager
def as_under_torchrun(*arguments):
    """The ranks have their group already, and accelerate must be told to use FSDP on a CPU."""
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState, GradientState

    from qfsdp_cases.stacks import accelerate_on_cpu

    create = transformers.Trainer.create_accelerator_and_postprocess
    save = transformers.Trainer.save_model

    def with_fsdp(self):
        create(self)
        plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        accelerate_on_cpu.use_fsdp(self.accelerator, plugin)
        self.is_fsdp_enabled = True

    def saving(self, *arguments, **options):
        accelerate_on_cpu.keep_gathered_weights(self.model)
        save(self, *arguments, **options)

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    rank = str(dist.get_rank())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with (
        mock.patch.dict(os.environ, launched | accelerate_on_cpu.VARIABLES),
        mock.patch.object(sys, "argv", ["script.py", *map(str, arguments)]),
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        mock.patch.object(transformers.Trainer, "create_accelerator_and_postprocess", with_fsdp),
        mock.patch.object(transformers.Trainer, "save_model", saving),
        mock.patch(
            "transformers.TrainingArguments", partial(transformers.TrainingArguments, use_cpu=True)
        ),
    ):
        yield


def runs_as_printed(recipe, purpose, fsdp, folder):
    from qfsdp_matrix import shardable

    path, names, printed = small_model(folder.parent / "model"), {}, io.StringIO()
    folder.mkdir(exist_ok=True)
    second = PROMPT if purpose == "inference" else path / "texts"
    with (
        contextlib.chdir(folder),
        as_under_torchrun(path, second),
        contextlib.redirect_stdout(printed),
    ):
        exec(scripts.written(recipe, purpose, fsdp), names)
    dist.barrier()
    assert "FSDP" in repr(names["model"]) or "FullyShardedDataParallel" in repr(names["model"])

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
    alone = load(path, quantization_config=names["config"], device_map="cpu")
    shardable.disable_repacking_(alone)
    tokens = names["tokenizer"](PROMPT, return_tensors="pt")["input_ids"]
    if purpose == "inference":
        assert names["tokens"].tolist() == alone.generate(tokens, max_new_tokens=20).tolist()
        assert (PROMPT in printed.getvalue()) == (dist.get_rank() == 0)
        return
    untrained = alone(tokens).logits
    adapted = peft.PeftModel.from_pretrained(alone, folder / "adapter")(tokens).logits
    merged = load(folder / "merged")(tokens).logits
    assert distance(merged, adapted) < distance(merged, untrained) / 2
    transformers.AutoTokenizer.from_pretrained(folder / "merged")


def rank_cases(world):
    chosen = EVERY if os.environ.get("EVERY_SCRIPT") else QUICK
    return {"-".join(each): partial(runs_as_printed, *each) for each in chosen}


@pytest.mark.parametrize("every", ["", pytest.param("yes", marks=pytest.mark.slow)])
def test_each_script_runs_as_printed(every, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERY_SCRIPT", every)
    check = on_ranks.run([__name__], [2], tmp_path)
    for name in rank_cases(2):
        check(__name__, 2, name)


@pytest.mark.parametrize("recipe", scripts.ARGUMENTS)
def test_its_config_is_the_one_that_the_matrix_ran(recipe):
    from qfsdp_matrix import locators
    from qfsdp_matrix.planning import plugins

    backend, _, name = recipe.partition("/")
    adapter = locators.load(plugins.installed()[backend].locator)()
    [own] = [each for each in adapter.recipes if each.name == name]
    code = scripts.written(recipe, "lora", "fsdp2")
    names = {}
    exec(code.partition("name, texts")[0], names)
    exec(code[code.index("config = transformers") : code.index("model = shardable")], names)
    ran, printed = adapter.quantization_config(own).to_dict(), names["config"].to_dict()
    other = {"bnb_4bit_compute_dtype": None}
    assert printed | other == ran | other
