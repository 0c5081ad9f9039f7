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
# `recommend` prints no such script, since these weights pass no gradient.
EVERY = [each for each in EVERY if each[:2] != ("torchao/int8_dynamic", "lora")]
WITH_A_CONFIG = [recipe for recipe, arguments in scripts.ARGUMENTS.items() if arguments]
IN_WAN = "bitsandbytes/nf4 bitsandbytes/qlora bitsandbytes/int8_outliers torchao/int8_weight_only"
EVERY += product(IN_WAN.split(), ["wan"], ("fsdp2", "fsdp1"))
QUICK = [
    ("bitsandbytes/int8_outliers", "wan", "fsdp1"),
    ("compressed_tensors/w4a16", "lora", "fsdp2"),
    ("bitsandbytes/nf4", "lora", "fsdp2"),
    ("bitsandbytes/nf4", "lora", "fsdp1"),
    ("torchao/int8_weight_only", "inference", "fsdp2"),
]


def preload():
    global peft, transformers
    import peft
    import transformers

    transformers.Trainer, transformers.LlamaForCausalLM  # noqa: B018  (they load lazily)


def adapter_of(recipe):
    from qfsdp_matrix import locators
    from qfsdp_matrix.planning import plugins

    backend, _, name = recipe.partition("/")
    adapter = locators.load(plugins.installed()[backend].locator)()
    return adapter, next(each for each in adapter.recipes if each.name == name)


def small_model(folder, published):
    import tokenizers

    if dist.get_rank() == 0 and not folder.exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
        sizes |= {"vocab_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(**sizes)
        if published == "transformers/mxfp4":
            config = transformers.GptOssConfig(**sizes, num_local_experts=4)
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            model = transformers.AutoModelForCausalLM.from_config(config)
            if published:
                adapter, recipe = adapter_of(published)
                adapter.publish(model.bfloat16(), recipe, folder)
            else:
                model.save_pretrained(folder)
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


def wan_runs_as_printed(recipe, fsdp, folder):
    from qfsdp_cases.stacks import wan

    wan.allow_a_cpu()
    torch.manual_seed(0)
    own, before = folder / f"rank{dist.get_rank()}", wan.WAN.build()
    before.save_pretrained(own / "transformer")
    torch.save([(torch.randn(4, 2, 8, 8), torch.randn(4, 128)) for _ in range(5)], own / "pairs")
    names = {}
    with contextlib.chdir(folder), as_under_torchrun(own, own / "pairs"):
        exec(scripts.written(recipe, "wan", fsdp), names)
    dist.barrier()
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {2}
    inputs, _ = wan.WAN.arguments(torch.randn(1, 4, 2, 8, 8).bfloat16())
    merged = type(before).from_pretrained(folder / "merged", torch_dtype=torch.bfloat16)
    with torch.no_grad():
        assert distance(merged(*inputs).sample, names["model"](*inputs).sample) < 0.05


def runs_as_printed(recipe, purpose, fsdp, folder):
    from qfsdp_matrix import shardable

    if purpose == "wan":
        return wan_runs_as_printed(recipe, fsdp, folder)
    published = "" if recipe in WITH_A_CONFIG else recipe
    path = small_model(folder.parent / f"model{published.replace('/', '-')}", published)
    names, printed = {}, io.StringIO()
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
    if published:
        saved = transformers.AutoConfig.from_pretrained(path).quantization_config
        config = transformers.quantizers.AutoQuantizationConfig.from_dict
        names["config"] = config(saved | {"dequantize": True})
        load = partial(load, experts_implementation="eager")  # as packed experts are summed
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


@pytest.mark.parametrize("recipe", WITH_A_CONFIG)
def test_its_config_is_the_one_that_the_matrix_ran(recipe):
    adapter, own = adapter_of(recipe)
    code = scripts.written(recipe, "lora", "fsdp2")
    names = {}
    exec(code.partition("name, texts")[0], names)
    exec(code[code.index("config = transformers") : code.index("model = shardable")], names)
    ran, printed = adapter.quantization_config(own).to_dict(), names["config"].to_dict()
    other = {"bnb_4bit_compute_dtype": None}
    assert printed | other == ran | other
