"""A layer that passes no gradient has the same fault in the reference. It must still be red."""

import torch
from torchao import quantization

CONFIG = "Int8DynamicActivationInt8WeightConfig"


def test_dynamic_int8_passes_no_gradient_without_fsdp():
    layer = torch.nn.Linear(128, 128, bias=False).requires_grad_(False)
    quantization.quantize_(layer, getattr(quantization, CONFIG)())
    x = torch.randn(8, 128, requires_grad=True)
    (layer(x) + x).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_it_is_offered_for_inference_and_not_for_lora(cli):
    said = " ".join(cli("explain", CONFIG, "LoRA").split())
    assert "passes no gradient" in said
    assert "Working with fix" not in said
    assert "Working with fix: 2" in cli("explain", CONFIG, "inference")
    assert "```" not in cli("recommend", "--for", "lora", "--like", CONFIG, code=1)


def test_the_refusal_is_explained_whichever_layer_it_names(cli, tmp_path):
    (tmp_path / "log").write_text(
        "[rank1]: NotImplementedError: The library of model.layers.1.mlp.down_proj (Linear) passes"
        " no gradient to its input, with or without FSDP, so the layers before it would train on"
    )
    assert "Int8WeightOnlyConfig" in cli("explain", "--error", tmp_path / "log")
