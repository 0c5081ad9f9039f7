"""What `shardable` cannot do, it says, and leaves the model as it was."""

import collections
import runpy
from pathlib import Path

import pytest
import shardable_formats as formats
import torch
from shardable_models import Block, assert_same, batch, cast, layer, model
from torch import nn

from qfsdp_matrix import shardable


def refused(text):
    return pytest.raises(NotImplementedError, match=text)


def _trainable():
    module = layer("Subclass")
    module.weight.requires_grad = True
    return module


def _bitsandbytes(name, **options):
    import bitsandbytes

    return getattr(bitsandbytes.nn, name)(64, 64, **options)


def _repacked():
    module = layer("bitsandbytes/nf4")
    module.weight.quant_state.packing_format_for_cpu = True
    return module


def _buffers(**attributes):
    module = layer("Buffers")
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


class _Queue(collections.deque):
    def __init__(self):
        self.scale = torch.ones(1)


CANNOT_PREPARE = {
    "weight is trainable": _trainable,
    "has not been quantized yet": lambda: _bitsandbytes("Linear4bit"),
    "not been quantized yet": lambda: _bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "has_fp16_weights=False": lambda: _bitsandbytes("Linear8bitLt"),
    "repacked its weight": _repacked,
    "is a container": lambda: nn.ParameterList([formats.frozen(torch.ones(4, dtype=torch.int8))]),
    "attribute named 'shardable'": lambda: _buffers(shardable=True),
    "not in plain strided": lambda: _buffers(outliers=torch.eye(2).to_sparse()),
    "on the meta device": lambda: _buffers(scale=torch.ones(64, 1, device="meta")),
    "cannot be copied": lambda: _buffers(queue=_Queue()),
}


@pytest.mark.parametrize("reason", CANNOT_PREPARE)
def test_a_layer_is_refused_by_name_and_no_other_is_touched(reason):
    built = nn.ModuleDict({"good": layer("bitsandbytes/int8"), "bad": CANNOT_PREPARE[reason]()})
    weight = built["good"].weight
    with refused(f"Preparing bad .* for sharding is not supported: .*{reason}"):
        shardable.prepare_(built)
    assert built["good"].weight is weight and weight.CB is not None


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        shardable.prepare_({})
    with pytest.raises(ValueError, match="needs for_fsdp1"):
        shardable.prepare_(layer("Buffers"), storage_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="must be one of"):
        shardable.prepare_(layer("Buffers"), for_fsdp1=True, storage_dtype=torch.uint8)
    with refused("again with other arguments"):
        shardable.prepare_(shardable.prepare_(layer("Buffers")), for_fsdp1=True)


def test_unfreezing_or_deleting_a_weight():
    module = shardable.prepare_(layer("Parameters"))
    module.scale.requires_grad = True
    with refused("was made trainable after prepare_"):
        list(module.parameters())
    module.scale.requires_grad = False
    del module.scale
    assert not hasattr(module, "scale")
    with refused("Deleting scale"):
        module(batch())


def test_a_new_weight_that_is_not_quantized_yet():
    module = shardable.prepare_(layer("bitsandbytes/nf4"))
    module.weight = _bitsandbytes("Linear4bit").weight
    with refused("has not been quantized yet"):
        module.state_dict()


MISDEEDS = {
    "rewrites": lambda self: self.weight.scales.rows.mul_(2),
    "rewrites one": lambda self: setattr(self.weight, "data", self.weight.data.flip(0)),
    "rewrites one of": lambda self: setattr(self.weight.scales, "rows", torch.ones(64, 1)),
    "replaces its weight": lambda self: setattr(self, "weight", formats.frozen(torch.ones(1))),
    "keeps its weight in cache": lambda self: setattr(self, "cache", self.decode()),
    "keeps its weight in row": lambda self: setattr(self, "row", [self.weight[0]]),
}


@pytest.mark.parametrize("deed", MISDEEDS)
def test_a_forward_that_changes_or_keeps_its_weight(deed):
    class Restless(formats.Attributes):
        def forward(self, x):
            MISDEEDS[deed](self)
            return x

    module = shardable.prepare_(Restless(nn.Linear(64, 64)))
    for _ in range(2):
        with refused(f"its forward {deed}"):
            module(batch())


def test_a_cast_of_the_model_leaves_the_bytes():
    module, reference = (layer("Buffers") for _ in range(2))
    reference.load_state_dict(module.state_dict())
    shardable.prepare_(module, for_fsdp1=True).bfloat16().float()
    reference.bias.data = reference.bias.bfloat16().float()
    assert_same(module(batch()), reference(batch()))


def test_a_cast_of_the_bytes():
    module = cast(shardable.prepare_(layer("Buffers"), for_fsdp1=True), torch.bfloat16)
    with refused("Casting the bytes"):
        module(batch(torch.bfloat16))


@pytest.mark.parametrize(
    ("dtype", "through"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
    ],
)
def test_a_cast_there_and_back(dtype, through):
    module = shardable.prepare_(layer("Buffers", dtype), for_fsdp1=True)
    cast(cast(module, through), dtype)
    with refused("no longer holds its bytes"):
        module(batch(dtype))
    with refused("no longer holds its bytes"):
        shardable.full_state_dict(module)


def test_a_low_precision_input_that_the_library_cannot_take():
    module = shardable.prepare_(layer("torchao/intx_weight_only"))
    with refused("mixed precision cannot cast its quantized weight"):
        module(batch(torch.bfloat16))
    with torch.autocast("cpu", torch.bfloat16):
        assert module(batch(torch.bfloat16)).dtype == torch.bfloat16


def _with_bits(bits):
    return lambda: _buffers(bits=bits)


LOOKALIKES = {
    "nf4 and fp4": (lambda: layer("bitsandbytes/nf4"), lambda: layer("bitsandbytes/fp4")),
    "a setting": (_with_bits(4), _with_bits(8)),
    "a class": (lambda: layer("Buffers"), lambda: layer("ReadsInBackward")),
    "a shape": (lambda: layer("Buffers"), lambda: _buffers(scale=torch.ones(1, 64))),
}


@pytest.mark.parametrize("pair", LOOKALIKES)
def test_a_checkpoint_of_another_format_with_the_same_size(pair):
    saved, target = (shardable.prepare_(build()).shardable for build in LOOKALIKES[pair])
    ((theirs, data),), ((ours, before),) = saved.state_dict().items(), target.state_dict().items()
    assert data.shape == before.shape
    before = before.clone()
    with pytest.raises(RuntimeError, match="of another format, layout or version"):
        target.load_state_dict({theirs: data}, strict=False)
    with pytest.raises(RuntimeError, match="does not start with this layer's header"):
        target.load_state_dict({ours: data})
    with pytest.raises(RuntimeError, match="was cast from"):
        target.load_state_dict({ours: before.float()})
    assert_same(target.state_dict(), {ours: before})


def test_the_librarys_state_dict_given_to_load_state_dict():
    with pytest.raises(RuntimeError, match=r"Use shardable\.load_full_state_dict_"):
        shardable.prepare_(layer("Buffers")).load_state_dict(
            layer("Buffers").state_dict(), strict=False
        )


def _changed(kind, **entries):
    return lambda: model(kind).state_dict() | {f"1.{k}": v for k, v in entries.items()}


def _other_block_size():
    state = model("torchao/int8_weight_only").state_dict()
    state["1.base.weight"].block_size = [64, 1]
    return state


MISFITS = {
    "must pass a state dict": ("Buffers", lambda: None),
    "Missing keys: .*nf4": ("bitsandbytes/nf4", lambda: model("bitsandbytes/fp4").state_dict()),
    "Unexpected keys: 1.more": ("Buffers", _changed("Buffers", more=torch.ones(1))),
    "tensor of shape": ("Buffers", _changed("Buffers", **{"lora.a": torch.ones(1)})),
    "not of shape": ("Buffers", _changed("Buffers", **{"base.bias": torch.ones(1)})),
    "holds torch.float32": ("Buffers", _changed("Buffers", **{"base.codes": torch.ones(64, 64)})),
    "has other settings": (
        "bitsandbytes/int8",
        _changed("bitsandbytes/int8", **{"base.weight_format": torch.tensor(1).byte()}),
    ),
    "does not fit 1.base": ("torchao/int8_weight_only", _other_block_size),
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_full_state_dict_that_does_not_fit(reason):
    kind, state = MISFITS[reason]
    target = shardable.prepare_(model(kind, seed=1))
    before = target(batch())
    with pytest.raises(ValueError, match=reason):
        shardable.load_full_state_dict_(target, state())
    assert_same(target(batch()), before)


def test_a_model_on_the_meta_device_needs_memory_and_then_a_checkpoint():
    reference = model("bitsandbytes/nf4_double_quant")
    target = shardable.prepare_(model("bitsandbytes/nf4_double_quant", seed=1)).to("meta")
    with pytest.raises(ValueError, match=r"Call model\.to_empty first"):
        shardable.load_full_state_dict_(target, reference.state_dict())
    for parameter in target.to_empty(device="cpu").parameters():
        parameter.data.zero_()
    with refused("after to_empty it needs a checkpoint"):
        target(batch())
    shardable.load_full_state_dict_(target, reference.state_dict())
    assert_same(target(batch()), reference(batch()))


def test_what_no_wrapping_can_give_fsdp1():
    with refused(r"Call shardable.prepare_\(model\) first"):
        shardable.wrap_policy(model("Parameters"), [Block])
    built = shardable.prepare_(model("Buffers"), for_fsdp1=True)
    with pytest.raises(ValueError, match="has no Conv1d"):
        shardable.wrap_policy(built, [nn.Conv1d])
    built[0].norm.bias.data = built[0].norm.bias.data.half()
    with refused(r"several dtypes in 0\.norm"):
        shardable.wrap_policy(built, [Block])
    tied = nn.Sequential(*(nn.LayerNorm(4, bias=False) for _ in range(4)))
    tied[1].weight, tied[3].weight = tied[0].weight, tied[2].half().weight
    with refused("Tied parameters"):
        shardable.wrap_policy(tied, [])


def test_torchao_alone_has_no_backward_for_mx_weights(capsys):
    """Which is why their training cells are red under `shardable` too."""
    runpy.run_path(str(Path(__file__).parents[2] / "examples/torchao_mx_backward.py"))
    assert capsys.readouterr().out.count("the backward raises") == 2
