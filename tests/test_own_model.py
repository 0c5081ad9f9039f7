"""--model: a factory, or a transformers config with random weights."""

import json

import psutil
import pytest

from product import run, statuses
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


def test_a_factory_model_shows_the_lost_scales(factories, tmp_path):
    case = "bitsandbytes/nf4/fsdp2/before/base/w2"
    cells = run(tmp_path, f"{case}/backward", f"{case}/checkpoint", "--model", f"{factories}:net")
    assert list(statuses(cells).values()) == ["pass", "wrong"]
    assert files.load(tmp_path).environment.model == "mine.py:net"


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
        own_model.inspect(ModelSpec(config(tmp_path, model_type="llama")), [], 0)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    source = config(tmp_path, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(UsageError, match="custom code"):
        own_model.inspect(ModelSpec(source, 1), [], 0)
    assert not (tmp_path / "ran").exists()
