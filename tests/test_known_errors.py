"""Makes each error happen that no cell gives, on real ranks, and has `explain` name it."""

import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard

import on_ranks
from qfsdp_matrix.analysis.matching import without_a_cell
from qfsdp_matrix.analysis.notes import KNOWN_ERRORS


def preload():
    import bitsandbytes.nn.parametrize  # noqa: F401
    import peft  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401


def four_bit_llama(folder, **options):
    import transformers

    if dist.get_rank() == 0:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
        folder.mkdir()
        model = transformers.LlamaForCausalLM(config)
        config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    dist.barrier()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=config, **options
    )


def with_adapters(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules=["q_proj"]))


def scalar_scale(folder):
    layer = nn.Linear(4, 4)
    layer.scale = nn.Parameter(torch.tensor(1.0))
    fully_shard(layer)


def merging(folder):
    fully_shard(with_adapters(four_bit_llama(folder))).merge_and_unload()


def adding_an_adapter(folder):
    with_adapters(fully_shard(four_bit_llama(folder)))


def fused_experts(folder):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    experts = nn.Module()
    experts.up_proj = nn.Parameter(torch.randn(2, 64, 64))
    replace_parameter_4bit(experts, "up_proj")

    get_model_state_dict(fully_shard(nn.Sequential(experts)))


def saving(folder):
    model = fully_shard(four_bit_llama(folder))
    with mock.patch("torch.distributed.is_initialized", return_value=False):  # so all ranks write
        model.save_pretrained(folder / f"saved{dist.get_rank()}")


def sharding_at_load(folder):
    from transformers.distributed import DistributedConfig

    model = four_bit_llama(folder, distributed_config=DistributedConfig(fsdp_size=2))
    model(torch.tensor([[1, 2]]))


DOING = {
    scalar_scale: "0-D",
    merging: "Merging",
    adding_an_adapter: "Merging",
    fused_experts: "fused experts",
    saving: "save_pretrained",
    sharding_at_load: "DistributedConfig",
}


def is_named(action):
    def case(folder):
        with pytest.raises(Exception) as raised:
            action(folder)
        log = "".join(traceback.format_exception(raised.value))
        found = [error.doing for error in without_a_cell(log)]
        assert [DOING[action] in doing for doing in found] == [True], log

    return case


def rank_cases(world):
    return {action.__name__: is_named(action) for action in DOING}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return on_ranks.run([__name__], [2], tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", rank_cases(2))
def test_the_error_happens_and_is_named(check, name):
    check(__name__, 2, name)


def test_each_known_error_rests_on_a_run():
    assert all(any(part in error.doing for part in DOING.values()) for error in KNOWN_ERRORS)


def test_its_message_alone_is_named_but_not_from_a_users_own_frame(cli, tmp_path):
    message = "RuntimeError: start (0) + length (9) exceeds dimension size (4)."
    log = tmp_path / "log"
    log.write_text(f'  File "train.py", line 3, in step\n    x.narrow(0, 0, 9)\n{message}')
    assert "No match" in cli("explain", "--error", log, code=1)
    log.write_text("[rank1]: AttributeError: 'DTensor' object has no attribute 'quant_state'")
    assert "merge=True" in cli("explain", "--error", log)
