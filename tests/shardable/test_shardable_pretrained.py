"""A transformers model in one process: loading in pieces, peft, and every way to save."""

import copy
import errno
import json
import os
import resource
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from shardable_models import assert_same, model
from shardable_transformers import (
    AUTO,
    EXPERTS,
    adapted,
    checkpoint,
    config,
    load,
    logits,
    offloaded,
    train,
)

from qfsdp_matrix import shardable
from qfsdp_matrix.shardable import offload

each_library = pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("moe"), "moe")


def refused(text):
    return pytest.raises(NotImplementedError, match=text)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def mapped_files(folder):
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]


# Loading.


@each_library
@pytest.mark.parametrize("prequantized", [False, True])
def test_from_pretrained_gives_the_prepared_model_from_files(llama, tmp_path, kind, prequantized):
    reference, options, path = load(llama, kind), {"quantization_config": config(kind)}, llama
    if prequantized:
        reference.save_pretrained(path := tmp_path / "saved")
        reference, options = load(path), {}
    loaded = shardable.from_pretrained(AUTO, path, offload_folder=tmp_path / "wait", **options)
    assert_same(logits(loaded), logits(reference))
    assert loaded.num_parameters() == reference.num_parameters()
    reference.requires_grad_(False)
    assert_same(loaded.state_dict(), shardable.prepare_(reference).state_dict())
    assert not list((tmp_path / "wait").iterdir())
    assert len(mapped_files(tmp_path / "wait")) == 14  # one for each layer
    pages = sum(-(-p.nbytes // 4096) for p in loaded.parameters() if p.dtype == torch.uint8)
    assert sum(offloaded(tmp_path / "wait").values()) <= pages * 4096  # each is written once


def test_each_layer_is_in_the_file_once_the_next_is_loaded(llama, tmp_path):
    counts = []

    def count(module, name, parameter):
        if hasattr(parameter, "qdata"):
            counts.append(len(mapped_files(tmp_path)))

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        options = {"quantization_config": config("torchao"), "offload_folder": tmp_path}
        shardable.from_pretrained(AUTO, llama, **options)
    assert len(counts) == 14
    assert all(count >= number - 1 for number, count in enumerate(counts))


@each_library
def test_a_full_disk_is_named(llama, tmp_path, kind):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot wait in {tmp_path} .* offload_folder"):
            options = {"quantization_config": config(kind), "offload_folder": tmp_path}
            shardable.from_pretrained(AUTO, llama, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_a_folder_in_memory_is_warned_of(llama, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    with pytest.warns(UserWarning, match="lies in memory"):
        shardable.from_pretrained(AUTO, llama, quantization_config=config("nf4"))


def test_bad_arguments_of_from_pretrained(llama):
    with pytest.raises(ValueError, match=r"Leave out .* device_map"):
        shardable.from_pretrained(AUTO, llama, device_map="auto")
    with pytest.raises(ValueError, match="load_in_4bit=True"):
        options = {"quantization_config": config("int8"), "quantize_experts": True}
        shardable.from_pretrained(AUTO, llama, **options)


def test_float_experts_are_warned_of_with_their_share(moe):
    loaded = load(moe, "nf4")
    with pytest.warns(UserWarning, match=r"hold 8\d% of the model's bytes.*quantize_experts=True"):
        shardable.prepare_(loaded)


@pytest.mark.filterwarnings("error:The fused experts")
def test_experts_that_are_quantized_as_they_load(moe, monkeypatch):
    monkeypatch.setattr(offload, "_SLICE_ELEMENTS", 4096)  # so that there are several
    reference = load(moe, "nf4", experts=True)
    options = {"quantization_config": config("nf4"), "quantize_experts": True}
    loaded = shardable.from_pretrained(AUTO, moe, **options)
    assert_same(logits(loaded), logits(reference))
    state = reference.state_dict()
    assert_same(shardable.full_state_dict(loaded), dict(shardable.full_state_dict(reference)))
    assert sorted(loaded.state_dict()) == sorted(shardable.prepare_(reference).state_dict())

    other = shardable.prepare_(load(checkpoint(moe.parent, "moe", seed=1), "nf4", experts=True))
    shardable.load_full_state_dict_(other, state)
    assert_same(logits(other), logits(loaded))


# peft.


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("nf4", {"use_dora": True}),
        ("torchao", {"use_dora": True}),
        ("nf4", {"init_lora_weights": "olora"}),
        ("int8", {"init_lora_weights": "olora"}),
    ],
)
def test_adapters_that_read_or_replace_the_weight(llama, tmp_path, kind, options):
    reference = adapted(load(llama, kind), **options)
    loading = {"quantization_config": config(kind), "offload_folder": tmp_path}
    prepared = adapted(shardable.from_pretrained(AUTO, llama, **loading), **options)
    assert train(prepared) == train(reference)
    assert_same(prepared.state_dict(), shardable.prepare_(reference).state_dict())


@each_library
def test_merging_before_sharding(llama, tmp_path, kind):
    reference = adapted(load(llama, kind)).merge_and_unload()
    prepared = adapted(shardable.prepare_(load(llama, kind))).merge_and_unload()
    assert_same(logits(prepared), logits(reference))
    assert not torch.equal(logits(prepared), logits(load(llama, kind)))
    prepared.save_pretrained(tmp_path)
    assert_same(logits(load(tmp_path)), logits(reference))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_dequantize_before_sharding(llama, tmp_path, kind):
    reference = load(llama, kind).dequantize()
    shardable.prepare_(load(llama, kind)).dequantize().save_pretrained(tmp_path)
    assert_same(logits(load(tmp_path)), logits(reference))


# Saving.


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao", "native"])
def test_every_way_to_save_gives_what_the_library_loads(llama, tmp_path, kind):
    prepared, expected = shardable.prepare_(load(llama, kind)), logits(load(llama, kind))
    ways = {
        "method": copy.deepcopy(prepared).save_pretrained,
        "own": lambda f: prepared.save_pretrained(f, state_dict=prepared.state_dict()),
        "full": lambda f: prepared.save_pretrained(
            f, state_dict=shardable.full_state_dict(prepared)
        ),
        "ours": lambda f: shardable.save_pretrained(adapted(copy.deepcopy(prepared)), f),
    }
    for name, save in ways.items():
        save(tmp_path / name)
        assert_same(logits(load(tmp_path / name)), expected)
    assert_same(logits(prepared), expected)
    again = shardable.from_pretrained(AUTO, tmp_path / "ours")
    shardable.save_pretrained(again, tmp_path / "ours")  # over the files that it came from
    assert_same(logits(load(tmp_path / "ours")), expected)


def test_the_method_refuses_what_would_not_load(llama, tmp_path):
    prepared = shardable.prepare_(load(llama, "nf4"))
    with refused("call shardable.save_pretrained"):
        prepared.save_pretrained(tmp_path / "no", state_dict={"lm_head.weight": torch.ones(1)})
    with refused("call shardable.save_pretrained"):
        adapted(prepared).get_base_model().save_pretrained(tmp_path / "no")
    assert not list(tmp_path.iterdir())


def test_a_model_that_transformers_did_not_quantize_is_saved_only_merged(llama, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    loaded = load(llama)
    quantize_(loaded.model, Int8WeightOnlyConfig())
    shardable.prepare_(loaded)
    for save in loaded.save_pretrained, lambda f: shardable.save_pretrained(loaded, f):
        with refused("transformers did not quantize it.* merge=True"):
            save(tmp_path / "no")
    assert not list(tmp_path.iterdir())
    shardable.save_pretrained(loaded, tmp_path, merge=True)
    torch.testing.assert_close(logits(load(tmp_path)), logits(loaded), atol=1e-4, rtol=0)


def test_four_bit_experts_are_saved_only_merged(moe, tmp_path):
    prepared = shardable.prepare_(load(moe, "nf4", experts=True))
    for save in prepared.save_pretrained, lambda f: shardable.save_pretrained(prepared, f):
        with refused(r"Saving model.layers.0.mlp.experts .* merge=True"):
            save(tmp_path / "no")
    assert not list(tmp_path.iterdir())
    prepared = adapted(prepared, target_parameters=EXPERTS)
    shardable.save_pretrained(prepared, tmp_path, merge=True)
    torch.testing.assert_close(logits(load(tmp_path)), logits(prepared), atol=1e-4, rtol=0)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert sorted(index["weight_map"]) == sorted(load_file(moe / "model.safetensors"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("nf4", {}), ("nf4", {"use_dora": True}), ("int8", {"bias": "all"})],
)
def test_float_weights_are_those_of_dequantizing_and_then_merging(llama, kind, options):
    prepared = adapted(shardable.prepare_(load(llama, kind)), **options)
    before = logits(prepared)
    floats = adapted(load(llama, kind).dequantize(), **options)
    peft.set_peft_model_state_dict(floats, peft.get_peft_model_state_dict(prepared))
    assert_same(dict(shardable.float_weights(prepared)), floats.merge_and_unload().state_dict())
    for _, tensor in shardable.float_weights(prepared):
        tensor.zero_()
    assert_same(logits(prepared), before)


def test_only_active_adapters_are_merged(llama):
    plain = dict(shardable.float_weights(shardable.prepare_(load(llama, "nf4"))))
    prepared = adapted(shardable.prepare_(load(llama, "nf4")), modules_to_save=["lm_head"])
    with prepared.disable_adapter():
        assert_same(dict(shardable.float_weights(prepared)), plain)
    prepared.add_adapter("zeros", peft.LoraConfig(target_modules=["k_proj"]))
    prepared.set_adapter("zeros")
    assert_same(dict(shardable.float_weights(prepared)), plain)


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    [
        ("llama", "torchao", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("llama", "nf4", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("gpt2", "nf4", {"target_modules": ["c_attn", "c_proj"]}),
    ],
)
def test_a_merged_model_computes_as_the_adapted_one(tmp_path, architecture, kind, options):
    prepared = shardable.prepare_(load(checkpoint(tmp_path, architecture), kind))
    prepared = adapted(prepared, **options)
    shardable.save_pretrained(prepared, tmp_path / "merged", merge=True)
    merged, info = AUTO.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(info.values()) and not hasattr(merged.config, "quantization_config")
    assert merged.config.tie_word_embeddings == (architecture == "gpt2")
    torch.testing.assert_close(logits(merged), logits(prepared), atol=1e-4, rtol=0)


def test_what_cannot_be_merged_or_saved_is_named(llama, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    prompted = peft.get_peft_model(shardable.prepare_(load(llama, "nf4")), prompt)
    with refused("Merging PROMPT_TUNING"):
        shardable.save_pretrained(prompted, tmp_path, merge=True)
    with refused("is quantized and was not prepared"):
        next(shardable.float_weights(load(llama, "nf4")))
    with pytest.raises(TypeError, match="not a transformers model"):
        shardable.save_pretrained(shardable.prepare_(model("Buffers")), tmp_path)
    prepared = adapted(shardable.prepare_(load(llama, "nf4")))
    prepared.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter"):
        shardable.save_pretrained(prepared, tmp_path, merge=True)


def test_a_save_replaces_the_weights_and_leaves_other_files(llama, tmp_path):
    load(llama).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    shardable.save_pretrained(shardable.prepare_(load(llama, "nf4")), tmp_path)
    assert_same(logits(load(tmp_path)), logits(load(llama, "nf4")))
    assert {"tokenizer.json", "model.safetensors"} & set(files(tmp_path)) == {"tokenizer.json"}


@pytest.mark.parametrize("step", ["write", "move"])
def test_a_save_that_fails_leaves_what_was_there(llama, tmp_path, monkeypatch, step):
    load(llama).save_pretrained(tmp_path)
    before, rename = files(tmp_path), os.rename

    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if step == "write":
        monkeypatch.setattr(transformers.GenerationConfig, "save_pretrained", fail)
    else:
        monkeypatch.setattr(
            os, "rename", lambda a, b: fail() if "index" in str(b) else rename(a, b)
        )
    prepared = shardable.prepare_(load(llama, "nf4"))
    for folder in tmp_path, tmp_path / "new" / "deep":
        with pytest.raises(OSError, match="No space"):
            shardable.save_pretrained(prepared, folder)
    assert files(tmp_path) == before


@pytest.fixture
def portable_4_bit_kernel(monkeypatch):
    """With AVX512, bitsandbytes' own kernel misreads rows that are no multiple of a block."""
    from bitsandbytes.backends.default.ops import _dequantize_4bit_compute
    from bitsandbytes.backends.utils import _get_4bit_code

    def dequantize(codes, scales, block, kind, shape, dtype):
        table = _get_4bit_code(kind, codes.device)
        return _dequantize_4bit_compute(codes.reshape(-1), scales, table, block, shape, dtype)

    monkeypatch.setattr(torch.ops.bitsandbytes.dequantize_4bit, "default", dequantize)


@pytest.mark.usefixtures("portable_4_bit_kernel")
@pytest.mark.parametrize(("name", "kind"), [("llama-torchao", "torchao"), ("moe-nf4", "nf4")])
@pytest.mark.filterwarnings("ignore:The fused experts")
def test_a_folder_of_the_prepared_models_own_keys_loads(tmp_path, name, kind):
    """These were written by a9c7fc7's `save_pretrained`, the first of them for FSDP1."""
    folder = Path(__file__).parent / "data/save_pretrained_1" / name
    settings = transformers.AutoConfig.from_pretrained(folder)
    quantization = transformers.quantizers.AutoQuantizationConfig.from_dict(
        vars(settings).pop("quantization_config")
    )
    AUTO.from_config(settings).save_pretrained(tmp_path)
    target = shardable.from_pretrained(AUTO, tmp_path, quantization_config=quantization)
    shardable.load_full_state_dict_(target, load_file(folder / "model.safetensors"))
    expected = torch.tensor(json.loads((folder / "last_logits.json").read_text()))
    torch.testing.assert_close(logits(target)[0, -1], expected)
