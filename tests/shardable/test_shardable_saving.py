"""Ways to save that once lost work with no error. What they write is loaded in a plain process."""

import os
import signal
from pathlib import Path

import peft
import plain_process
import pytest
import shardable_diffusers as wan
import torch
import transformers
from accelerate import Accelerator
from shardable_models import assert_same
from shardable_transformers import AUTO, EXPERTS, adapted, checkpoint, load, logits, offloaded

from qfsdp_matrix import shardable
from qfsdp_matrix.shardable import saving


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    yield root
    if list(root.rglob(plain_process.NOTE)):
        plain_process.check(root)


@pytest.fixture
def folder(root, request):
    return root / request.node.name


@pytest.fixture(scope="module")
def llama(root):
    return checkpoint(root)


@pytest.mark.parametrize("kind", ["nf4", "torchao"])
def test_a_model_whose_blocks_were_prepared_one_by_one(llama, folder, kind):
    model = load(llama, kind)
    for block in model.model.layers:
        shardable.prepare_(block)
    model.save_pretrained(folder)
    plain_process.expect(folder, logits(load(llama, kind)))


def test_accelerate_saves_the_librarys_format(llama, folder):
    model = shardable.prepare_(load(llama, "int8"))
    Accelerator(cpu=True).save_model(model, folder)
    model.config.save_pretrained(folder)
    plain_process.expect(folder, logits(load(llama, "int8")))


@pytest.mark.parametrize("way", ["get_peft_model", "add_adapter"])
def test_the_adapters_are_saved_beside_the_base(llama, folder, way):
    model = shardable.prepare_(load(llama, "torchao" if way == "add_adapter" else "nf4"))
    if way == "add_adapter":
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    else:
        model = adapted(model, modules_to_save=["norm"])
    (folder / "adapter").mkdir(parents=True)
    (folder / "adapter/tokenizer.json").write_text("{}")
    shardable.save_pretrained(model, folder)
    assert (folder / "adapter/tokenizer.json").exists()
    plain_process.expect(folder / "adapter", logits(model), base=folder)


def test_injected_adapters_are_saved_too(llama, folder):
    model = shardable.prepare_(load(llama, "nf4"))
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), model
    )
    shardable.save_pretrained(model, folder)
    plain_process.expect(folder / "adapter", logits(model), base=folder)


@pytest.mark.parametrize("active", ["default", "second"])
def test_a_second_adapter_around_a_saved_head(llama, folder, active):
    model = adapted(shardable.prepare_(load(llama, "nf4")), modules_to_save=["lm_head"])
    model.add_adapter(
        "second", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model.set_adapter(active)
    shardable.save_pretrained(model, folder, merge=True)
    plain_process.expect(folder, logits(model), tolerance=1e-4)


@pytest.mark.parametrize("method", ["OFT", "Vera", "IA3"])
def test_other_methods_are_merged(llama, folder, method):
    config = getattr(peft, f"{method}Config")(target_modules=["q_proj", "down_proj"])
    model = peft.get_peft_model(shardable.prepare_(load(llama, "nf4")), config)
    before = logits(model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    assert not torch.allclose(logits(model), before, atol=1e-3)
    shardable.save_pretrained(model, folder, merge=True)
    plain_process.expect(folder, logits(model), tolerance=1e-4)


@pytest.mark.parametrize("merge", [False, True])
def test_a_model_that_lacks_a_weight_is_not_saved(llama, folder, merge):
    model = shardable.prepare_(load(llama, "nf4"))
    model.model.norm = torch.nn.Identity()
    with pytest.raises(ValueError, match=r"would look for model\.norm\.weight"):
        shardable.save_pretrained(model, folder, merge=merge)
    assert not folder.exists()


def test_an_adapter_is_not_saved_beside_its_merged_model(llama, folder):
    model = adapted(shardable.prepare_(load(llama, "nf4")))
    shardable.save_pretrained(model, folder, merge=True)
    with pytest.raises(ValueError, match="holds a merged model"):
        model.save_pretrained(folder)
    plain_process.expect(folder, logits(model), tolerance=1e-4)


def test_pefts_own_merge_on_4_bit_experts_names_our_call(root, folder):
    model = shardable.prepare_(load(checkpoint(root, "moe"), "nf4", experts=True))
    model = adapted(model, target_modules=[], target_parameters=EXPERTS)
    expected = logits(model)
    with pytest.raises(NotImplementedError, match=r"shardable\.save_pretrained\(.*merge=True"):
        model.merge_and_unload()
    shardable.save_pretrained(model, folder, merge=True)
    plain_process.expect(folder, expected, tolerance=1e-4)


def test_a_signal_waits_until_the_files_are_in_place(llama, folder, monkeypatch):
    load(llama).save_pretrained(folder)
    (folder / ".saving-of-a-killed-job/replaced").mkdir(parents=True)
    (folder / ".saving-of-another").mkdir()
    rename, seen = os.rename, []

    def rename_and_be_ended(source, target):
        rename(source, target)
        if Path(source).parent == folder:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "rename", rename_and_be_ended)
    handler = signal.signal(signal.SIGTERM, lambda *_: seen.append(sorted(os.listdir(folder))))
    try:
        shardable.save_pretrained(shardable.prepare_(load(llama, "nf4")), folder)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert seen[0] == sorted(os.listdir(folder)) and not list(folder.glob(".*"))
    plain_process.expect(folder, logits(load(llama, "nf4")))


def test_a_folder_of_our_bytes_names_the_way_to_load_it():
    folder = Path(__file__).parent / "data/save_pretrained_1/llama-torchao"
    with pytest.raises(ValueError, match=r"prepared model's bytes.*load_full_state_dict_"):
        shardable.from_pretrained(AUTO, folder)


def test_a_release_that_could_not_save_is_named_at_once(llama, monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "get_expanded_tied_weights_keys")
    with pytest.raises(NotImplementedError, match=r"Install transformers 5\.5"):
        shardable.from_pretrained(AUTO, llama)


# diffusers.


@pytest.mark.parametrize("kind", ["int8", "nf4", "torchao"])
def test_every_way_to_save_wan(root, folder, kind, monkeypatch):
    monkeypatch.setattr(saving, "_FILE_BYTES", 1)  # a file for each block
    path, counts = wan.checkpoint(root), []
    expected = wan.output(wan.load(path, kind))
    load_one = wan.diffusers.models.model_loading_utils.set_module_tensor_to_device

    def count(*args, **kwargs):
        counts.append(sum(offloaded(folder / "wait").values()))
        return load_one(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(
            wan.diffusers.models.model_loading_utils, "set_module_tensor_to_device", count
        )
        options = wan.options(kind) | {"offload_folder": folder / "wait"}
        options["torch_dtype"] = torch.float32
        model = shardable.from_pretrained(wan.WAN, path, **options).requires_grad_(False)
    assert len(set(counts)) > 5  # the layers left memory one by one
    torch.testing.assert_close(wan.output(model), expected)
    model.save_pretrained(folder / "method")
    plain_process.expect(folder / "method", expected)
    again = shardable.from_pretrained(wan.WAN, folder / "method", torch_dtype=torch.float32)
    torch.testing.assert_close(wan.output(again), expected)

    trained = wan.output(wan.adapted(model))
    shardable.save_pretrained(model, folder / "ours")
    plain_process.expect(folder / "ours", expected)
    plain_process.expect(folder / "ours/adapter", trained, base=folder / "ours")
    shardable.save_pretrained(model, folder / "merged", merge=True)
    # int8 rounds the activations too, which a float model does not.
    plain_process.expect(folder / "merged", trained, tolerance=0.05 if kind == "int8" else 1e-4)


def test_layerwise_casting(root, folder):
    def cast():
        model = wan.load(wan.checkpoint(root), None)
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        return model

    expected, model = wan.output(cast()), shardable.prepare_(cast())
    assert torch.float8_e4m3fn not in {parameter.dtype for parameter in model.parameters()}
    assert_same(wan.output(model), expected)
    assert_same(shardable.full_state_dict(model), cast().state_dict())
    shardable.save_pretrained(model, folder, merge=True)
    plain_process.expect(folder, expected)
