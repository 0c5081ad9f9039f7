"""--model: a factory, or a transformers config with random weights."""

import json
import subprocess
import sys

import psutil
import pytest
import torch

from product import cells_in, run, statuses
from qfsdp_cases.kit import models
from qfsdp_cases.stacks import own_model
from qfsdp_matrix.commands.session import Session
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Execution, Selection
from qfsdp_matrix.results import files
from qfsdp_matrix.suite import ModelSpec

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 32,
}
FACTORIES = """
import torch
from torch import nn

def net():
    torch.manual_seed(0)  # as if it loaded its weights
    return nn.Sequential(nn.Linear(64, 128), nn.Dropout(0.5), nn.Linear(128, 64)), torch.ones(3, 64)

class Shifted(nn.Sequential):
    def forward(self, x, shift, scale):
        return super().forward(x + shift) * scale

def by_name():
    return Shifted(*net()[0]), {"x": torch.ones(3, 64), "shift": torch.ones(64), "scale": 2.0}

def by_place():
    return by_name()[0], tuple(by_name()[1].values())

def convolution():
    return nn.Conv1d(4, 4, 3)

def huge():
    return nn.Linear(2**20, 2**20)

def nothing():
    pass
"""


@pytest.fixture
def factories(tmp_path):
    (tmp_path / "mine.py").write_text(FACTORIES)
    return tmp_path / "mine.py"


def config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(SMALL | fields))
    return f"hf:{folder}"


def test_a_model_has_one_reference_in_memory_at_a_time(cli, commands, factories, tmp_path):
    cells = [f"native/int8/fsdp2/before/base/w2/{check}" for check in ("backward", "checkpoint")]
    cli("run", *cells, "--model", f"{factories}:net", "--device=cpu", "--out", tmp_path)
    assert statuses(cells_in(tmp_path)) == dict.fromkeys(cells, "pass")
    assert commands == ["prepare", "join", "run"] * 2


@pytest.mark.parametrize("factory", ["by_name", "by_place"])
def test_an_example_may_have_several_inputs(factories, factory):
    blueprint = own_model._blueprint(ModelSpec(f"{factories}:{factory}", None), hide_head=False)
    batch, model = blueprint.sample(torch.Generator(), 0), blueprint.build()
    args, kwargs = blueprint.arguments(batch)
    assert torch.equal(model(*args, **kwargs), model(batch, 1, 2))


@pytest.mark.slow
def test_a_diffusers_pipeline_is_taken_for_its_transformer(cli, tmp_path):
    from qfsdp_cases.stacks import wan

    wan.WAN.build().save_pretrained(folder := tmp_path / "wan" / "transformer")
    cases = (f"bitsandbytes/nf4/fsdp2/before/diffusers{fix}" for fix in ("", "+shardable"))
    cells = [f"{case}/w2/state_dict" for case in cases]
    found = run(tmp_path / "out", *cells, "--model", f"hf:{folder.parent}")
    assert [found[cell].status for cell in cells] == ["wrong", "pass"]
    (folder / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    said = cli("run", cells[0], "--model", f"hf:{folder}", "--out", tmp_path / "other", code=2)
    assert "FILE.py:FACTORY" in said


@pytest.mark.slow
def test_a_published_checkpoint_is_tested_through_trainer(tmp_path):
    import transformers

    from qfsdp_adapters import compressed_tensors

    sizes = SMALL | {"num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    compressed_tensors.write(model, "W4A16", tmp_path / "model", group_size=32)
    flags = "--fsdp", "fsdp2", "--check", "checkpoint", "--model", f"hf:{tmp_path / 'model'}"
    found = {cell.scenario: cell.status for cell in run(tmp_path / "out", *flags).values()}
    assert found == {"trainer": "error", "shardable+trainer": "pass"}


@pytest.mark.slow
def test_a_factory_model_shows_the_lost_scales(factories, tmp_path):
    case = "bitsandbytes/nf4/fsdp2/before/base/w2"
    cells = run(tmp_path, f"{case}/backward", f"{case}/checkpoint", "--model", f"{factories}:net")
    assert list(statuses(cells).values()) == ["pass", "wrong"]
    assert files.load(tmp_path).environment.model == "mine.py:net"


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 2},
        {"model_type": "bert"},
    ],
    ids=["mixtral", "bert"],
)
def test_a_config_runs_with_fewer_layers(tmp_path, fields):
    flags = ["--layers", "2", "--check", "backward", "--check", "checkpoint", "--world-size", "3"]
    cells = run(tmp_path, "native/int8/fsdp2/after", "--model", config(tmp_path, **fields), *flags)
    assert list(statuses(cells).values()) == ["pass", "pass"], cells


@pytest.mark.slow
def test_a_mixture_is_judged_on_what_can_be_quantized(tmp_path, cli):
    model = config(tmp_path, model_type="mixtral", num_local_experts=16, num_key_value_heads=2)
    case = "bitsandbytes/nf4/fsdp2/before/shardable/w2"
    cells = run(tmp_path, f"{case}/forward", f"{case}/memory", "--model", model, "--layers", 1)
    assert list(statuses(cells).values()) == ["pass", "pass"], cells
    assert cells[f"{case}/memory"].metrics["quantizable_fraction"] < 0.1
    assert "of the model is quantized" in cli("explain", case, "--results", tmp_path)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "llama4", "mistral3"])
def test_a_model_with_a_text_config_is_taken_for_its_text_model(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "text_config": SMALL}))
    model = own_model.skeleton(own_model.locate(f"hf:{tmp_path}", 2))
    assert len(models.block_names(model)) == 2
    assert model.get_input_embeddings().weight.shape == (96, 64)


def test_a_quantized_checkpoint_has_one_recipe_or_is_refused_by_name(cli, tmp_path):
    saved = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    model = config(tmp_path, model_type="llama", quantization_config=saved)
    assert all(i.startswith("bitsandbytes/nf4/") for i in cli("list", "--model", model).split())
    assert "as bitsandbytes/nf4" in cli("list", "--model", model, "--backend", "torchao", code=2)
    model = config(tmp_path, model_type="llama", quantization_config={"quant_method": "gptq"})
    assert "already quantized with gptq" in cli("list", "--model", model, code=2)


SAVE = """
import sys, transformers as t
folder, quantized = sys.argv[1:]
t.AutoModelForCausalLM.from_config(t.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
nf4 = t.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
t.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4).save_pretrained(quantized)
"""


@pytest.mark.slow
def test_a_quantized_checkpoint_is_tested_as_it_is_and_through_accelerate(tmp_path):
    config(tmp_path, model_type="llama", num_hidden_layers=2)
    subprocess.run([sys.executable, "-c", SAVE, tmp_path, tmp_path / "nf4"], check=True)
    flags = ["--model", f"hf:{tmp_path / 'nf4'}", "--fsdp", "fsdp2", "--check", "checkpoint"]
    flags += [f"--scenario={name}" for name in ("base", "shardable", "accelerate+shardable")]
    cells = run(tmp_path / "out", *flags, "--check", "backward")
    assert list(statuses(cells).values()) == ["pass", "wrong", *["pass"] * 4], cells


@pytest.mark.slow
def test_a_text_model_goes_through_accelerate(tmp_path):
    text = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    cell = "bitsandbytes/qlora/fsdp2/before/accelerate+shardable/w2/backward"
    cells = run(tmp_path / "out", cell, "--model", f"hf:{tmp_path}", "--layers", 2)
    assert statuses(cells) == {cell: "pass"}, cells


@pytest.mark.parametrize(
    ("factory", "says"),
    [("convolution", "nothing to quantize"), ("huge", "too large"), ("nothing", "must return")],
)
def test_an_unfit_model_is_refused_before_any_rank_starts(cli, factories, tmp_path, factory, says):
    out = tmp_path / "out"
    assert says in cli("run", "--model", f"{factories}:{factory}", "--out", out, code=2)
    assert not (out / "results.json").exists()


def test_room_is_judged_by_the_recipe_and_the_check(tmp_path):
    rows = psutil.virtual_memory().available // (2 * 64 * 1024)  # 64 bytes a parameter, on 2 ranks
    file = tmp_path / "large.py"
    file.write_text(f"import torch\ndef net(): return torch.nn.Linear(1024, {rows})")

    def start(recipe):
        cell = f"native/{recipe}/fsdp2/before/base/w2/optimizer"
        matrix = Matrix(Selection(patterns=(cell,), model=f"{file}:net"))
        return Session(matrix, Execution("cpu"), tmp_path)

    assert start("int8").environment.model == "large.py:net"
    with pytest.raises(UsageError, match="too large"):
        start("int8_training")


def test_a_config_without_weights_needs_layers(tmp_path):
    with pytest.raises(UsageError, match="--layers"):
        own_model.inspect(own_model.locate(config(tmp_path, model_type="llama"), None), [], 0)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    source = config(tmp_path, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(UsageError, match="custom code"):
        own_model.inspect(own_model.locate(source, 1), [], 0)
    assert not (tmp_path / "ran").exists()
