"""The native tensor with transformers and peft, on tiny random models."""

import copy
import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import on_ranks
from qfsdp_matrix.native import quantize_
from qfsdp_matrix.native.tensor import QuantizedWeight

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.quantizers import auto  # noqa: E402

from qfsdp_matrix.native.hugging_face import NativeConfig, save_pretrained  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Merging into a quantized weight")

FIXTURE = Path(__file__).with_name("pretrained_format_1")
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = {
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LM = transformers.AutoModelForCausalLM


def tiny(family="llama", auto_class=LM, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **options})
    return auto_class.from_config(config).eval()


def loaded(folder, kind="int8", family="llama", **options):
    tiny(family, **options).save_pretrained(folder / "float")
    return LM.from_pretrained(folder / "float", quantization_config=NativeConfig(kind))


def native(model):
    return {name for name, p in model.named_parameters() if isinstance(p, QuantizedWeight)}


def training(model):
    return {name for name, p in model.named_parameters() if p.requires_grad}


def output(model):
    with torch.no_grad():
        return model(TOKENS)[0]


def assert_same_bits(model, reference):
    state, expected = model.state_dict(), reference.state_dict()
    assert state.keys() == expected.keys()
    for name, value in expected.items():
        assert (type(state[name]), state[name].dtype) == (type(value), value.dtype), name
        pairs = zip(*(getattr(t, "parts", [t]) for t in (state[name], value)), strict=True)
        assert all(torch.equal(*pair) for pair in pairs), name
    assert torch.equal(output(model), output(reference))


def with_lora(model, **options):
    torch.manual_seed(1)
    conv1d = model.config.model_type == "gpt2"
    options = {"r": 2, "lora_alpha": 2, "init_lora_weights": False, **options}
    config = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=conv1d, **options)
    return peft.get_peft_model(model, config).eval()


# Saving and loading


@pytest.mark.parametrize(
    ("kind", "family", "dtype"),
    [("int8", "llama", torch.bfloat16), ("fp8", "llama", torch.float32), ("int8", "gpt2", None)],
)
def test_quantized_while_loading_then_saved_and_loaded(tmp_path, kind, family, dtype):
    model = loaded(tmp_path, kind, family, dtype=dtype)
    reference = LM.from_pretrained(tmp_path / "float")
    floats = reference.get_memory_footprint()
    quantize_(reference, kind, conv1d=True, filter_fn=lambda _, name: name != "lm_head")
    assert_same_bits(model, reference)
    model.save_pretrained(tmp_path / "saved", max_shard_size=600)
    again = LM.from_pretrained(tmp_path / "saved")
    assert_same_bits(again, reference)
    assert native(again) and training(again) == training(model) == training(reference)
    saved = sum(p.numel() * (p.itemsize - 1) for p in map(again.get_parameter, native(again)))
    assert again.get_memory_footprint() == reference.get_memory_footprint() == floats - saved
    again.save_pretrained(tmp_path / "twice")
    assert_same_bits(LM.from_pretrained(tmp_path / "twice"), reference)
    cast = LM.from_pretrained(tmp_path / "twice", dtype=torch.float16)
    assert {p.dtype for p in cast.parameters()} == {torch.float16}


def test_modules_to_not_convert_replaces_the_default(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = LM.from_pretrained(tmp_path, quantization_config=NativeConfig("fp8", [".*mlp"]))
    layers = {name.split(".")[-2] for name in native(model)}
    assert layers == {"q_proj", "k_proj", "v_proj", "o_proj", "lm_head"}


def test_another_head_stays_float_and_a_wrong_size_is_refused(tmp_path):
    loaded(tmp_path).save_pretrained(tmp_path / "saved")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert len(native(classifier)) == 7 and "score.weight" in training(classifier)
    assert len(native(transformers.AutoModel.from_pretrained(tmp_path / "saved"))) == 7
    for folder, options in (("saved", {}), ("float", {"quantization_config": NativeConfig()})):
        with pytest.raises(RuntimeError, match="mismatched"):
            LM.from_pretrained(tmp_path / folder, intermediate_size=40, **options)


def test_weights_that_transformers_splits_while_loading(tmp_path):
    tiny("nomic_bert", transformers.AutoModel).save_pretrained(tmp_path / "float")
    assert any("Wqkv" in name for name in load_file(tmp_path / "float/model.safetensors"))
    load = transformers.AutoModel.from_pretrained
    model = load(tmp_path / "float", quantization_config=NativeConfig("int8", []))
    reference = tiny("nomic_bert", transformers.AutoModel)
    quantize_(reference, "int8")
    model.save_pretrained(tmp_path / "loaded")
    save_pretrained(reference, tmp_path / "built")
    for other in (model, load(tmp_path / "loaded"), load(tmp_path / "built")):
        assert_same_bits(other, reference)


@pytest.mark.parametrize("master", [False, True])
def test_a_model_from_quantize_names_the_way_to_save_it(tmp_path, master):
    model, reference = (tiny(tie_word_embeddings=True) for _ in range(2))
    quantize_(model, "fp8", training=master)
    quantize_(reference, "fp8")
    with pytest.raises(RuntimeError, match=r"hugging_face\.save_pretrained\(model"):
        model.save_pretrained(tmp_path)
    save_pretrained(model, tmp_path)
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")
    again = LM.from_pretrained(tmp_path)
    assert_same_bits(again, reference)
    assert again.lm_head.weight is again.model.embed_tokens.weight


def test_what_cannot_be_saved_or_loaded_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'int8' or 'fp8'"):
        NativeConfig("int4")
    with pytest.raises(TypeError, match="list of names"):
        NativeConfig("int8", "lm_head")
    with pytest.raises(ValueError, match="no native weight"):
        save_pretrained(tiny(), tmp_path)
    with pytest.raises(TypeError, match="merge_and_unload"):
        save_pretrained(with_lora(tiny()), tmp_path)
    with pytest.raises(NotImplementedError, match="offloads"):
        LM.from_pretrained(FIXTURE, device_map={"model": "cpu", "lm_head": "disk"})
    model = loaded(tmp_path)
    quantize_(model.lm_head, "fp8")
    with pytest.raises(ValueError, match=r"one kind.*lm_head"):
        model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "float/model.safetensors")
    state["model.layers.0.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(state, tmp_path / "float/model.safetensors")
    with pytest.raises(RuntimeError, match="conversion"):
        LM.from_pretrained(tmp_path / "float", quantization_config=NativeConfig())


def test_a_checkpoint_of_format_1_still_opens():
    """The folder holds `tiny()` in int8, and its output on TOKENS. Never regenerate it."""
    model = LM.from_pretrained(FIXTURE)
    assert len(native(model)) == 7
    expected = json.loads((FIXTURE / "last_logits.json").read_text())
    torch.testing.assert_close(output(model)[0, -1], torch.tensor(expected))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format_version": 2}, ValueError, r"version 2.*Upgrade"),
        ({"kind": "fp8"}, RuntimeError, "conversion"),
    ],
)
def test_a_newer_or_mislabelled_checkpoint_is_refused(tmp_path, change, error, message):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"].update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(error, match=message):
        LM.from_pretrained(tmp_path)


def test_without_the_import_a_checkpoint_does_not_load(monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "qfsdp_native")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "qfsdp_native")
    with pytest.raises(RuntimeError):
        LM.from_pretrained(FIXTURE)


# peft


@pytest.mark.parametrize("by", ["transformers", "quantize_"])
def test_the_base_of_a_peft_model_is_saved_under_its_own_names(tmp_path, by):
    model = loaded(tmp_path)
    if by == "quantize_":
        model = LM.from_pretrained(tmp_path / "float")
        quantize_(model, "int8", filter_fn=lambda _, name: name != "lm_head")
    reference = copy.deepcopy(model)
    base = with_lora(model, modules_to_save=["lm_head"]).get_base_model()
    save = type(base).save_pretrained if by == "transformers" else save_pretrained
    save(base, tmp_path / "saved")
    assert_same_bits(LM.from_pretrained(tmp_path / "saved"), reference)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], inference_mode=True),
        peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
        ),
    ],
    ids=["lora", "frozen lora", "p-tuning"],
)
@pytest.mark.parametrize("filter_fn", [None, lambda layer, name: True], ids=["all", "filter"])
def test_adapters_stay_float(config, filter_fn):
    model = peft.get_peft_model(tiny(), copy.deepcopy(config))
    before = training(model)
    with warnings.catch_warnings(action="error"):
        quantize_(model, "int8", filter_fn=filter_fn)
    assert training(model) == before
    assert len(native(model)) == 8  # the base's seven layers, and its head


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("safe", [False, True])
def test_adapters_train_and_merge_as_on_the_dequantized_model(tmp_path, family, dora, safe):
    base = loaded(tmp_path, family=family)
    names = native(base)
    twin = with_lora(copy.deepcopy(base).dequantize(), use_dora=dora)
    model = with_lora(base, use_dora=dora)
    assert not native(twin)
    grads = []
    for net in (model, twin):
        params = [p for p in net.parameters() if p.requires_grad]
        grads.append(torch.autograd.grad(net(TOKENS, labels=TOKENS).loss, params))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    merged, exact = (net.merge_and_unload(safe_merge=safe) for net in (model, twin))
    assert native(merged) == names
    for name in names:
        weight = merged.get_parameter(name)
        error = (weight.dequantize() - exact.get_parameter(name)).abs()
        assert (error <= 0.501 * weight.scales).all(), name
    merged.save_pretrained(tmp_path / "merged")
    assert_same_bits(LM.from_pretrained(tmp_path / "merged"), merged)


def test_a_merge_warns_of_rounding_and_cannot_be_undone(tmp_path):
    model = with_lora(loaded(tmp_path))
    with pytest.warns(UserWarning, match="rounds it again"):
        model.merge_adapter()
    with pytest.raises(NotImplementedError, match="loading the base model again"):
        model.unmerge_adapter()


def test_pissa_refuses_and_works_before_quantizing(tmp_path):
    with pytest.raises(NotImplementedError, match=r"PiSSA.*quantize_ afterwards"):
        with_lora(loaded(tmp_path), init_lora_weights="pissa")
    model = with_lora(tiny(), init_lora_weights="pissa")
    quantize_(model, "int8")
    assert 0 < (output(model) - output(tiny())).norm() < 0.05 * output(tiny()).norm()


@pytest.mark.parametrize("mean_resizing", [False, True])
def test_resizing_needs_a_float_head(tmp_path, mean_resizing):
    model = loaded(tmp_path, tie_word_embeddings=True)
    before = output(model)
    model.resize_token_embeddings(14, mean_resizing=mean_resizing)
    assert output(model).size(-1) == 14
    torch.testing.assert_close(output(model)[..., :12], before)
    quantize_(model, "int8")
    with pytest.raises(NotImplementedError, match=r"resize_token_embeddings.*afterwards"):
        model.resize_token_embeddings(16, mean_resizing=mean_resizing)


# Conv1D


@pytest.mark.parametrize("options", [{}, {"training": True}, {"for_fsdp1": True}], ids=str)
def test_conv1d_layers_are_quantized_on_request(options):
    model = tiny("gpt2")
    with pytest.warns(UserWarning, match="4 Conv1D layers.*conv1d=True"):
        quantize_(model, "int8", **options)
    head_only = output(model)
    with warnings.catch_warnings(action="error"):
        quantize_(model, "int8", conv1d=False, **options)
        assert type(model.transformer.h[0].mlp.c_fc.weight) is nn.Parameter
        quantize_(model, "int8", conv1d=True, **options)
        quantize_(model, "int8", **options)
    assert 0 < (output(model) - head_only).norm() < 0.05 * head_only.norm()


# Sharded


def shards_trains_and_saves(folder, family, dora):
    tiny(family).save_pretrained(folder)  # only rank 0 writes
    dist.barrier()
    load = partial(LM.from_pretrained, folder, quantization_config=NativeConfig("int8"))
    model, reference = (with_lora(load(), use_dora=dora) for _ in range(2))
    base = load()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for net in (model, base):
        fully_shard(net, mesh=mesh)
    for net in (model, reference):
        net(TOKENS, labels=TOKENS).loss.backward()
    for name in training(reference):
        grad = model.get_parameter(name).grad.full_tensor()
        torch.testing.assert_close(grad, reference.get_parameter(name).grad)
    for name in native(reference):
        shard = model.get_parameter(name).to_local()
        assert 2 * shard.codes.numel() == reference.get_parameter(name).numel()
    base.save_pretrained(folder / "saved")
    dist.barrier()
    assert_same_bits(LM.from_pretrained(folder / "saved"), load())
    with pytest.raises(NotImplementedError, match="sharded"):
        base.dequantize()
    merged, expected = model.merge_and_unload(), reference.merge_and_unload()
    for name in native(expected):
        weight = merged.get_parameter(name).full_tensor().dequantize()
        torch.testing.assert_close(weight, expected.get_parameter(name).dequantize())


def rank_cases(world):
    return {
        "llama": partial(shards_trains_and_saves, family="llama", dora=True),
        "gpt2": partial(shards_trains_and_saves, family="gpt2", dora=False),
    }


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    check = on_ranks.run([__name__], [2], tmp_path)
    for case in rank_cases(2):
        check(__name__, 2, case)
