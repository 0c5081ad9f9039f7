"""`quantize_` on one process: what it chooses, what it refuses, and what it stores."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from qfsdp_matrix.native import quantize_, stored

FORMATS = [{}, {"training": True}, {"for_fsdp1": True}]
FIXTURE = Path(__file__).with_name("native_format_1.pt")


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.Linear(32, 5))


def quantized_mlp(kind="int8", seed=0, **options):
    model = mlp(seed)
    quantize_(model, kind, **options)
    return model


X = torch.linspace(-2, 2, 18).view(3, 6)


def test_the_filter_chooses_the_layers():
    model = quantized_mlp(filter_fn=lambda module, fqn: fqn == "2" and module.out_features == 5)
    changed = [name for name, p in model.named_parameters() if type(p) is not nn.Parameter]
    assert changed == ["2.weight"]
    assert list(model.state_dict()) == list(mlp().state_dict())


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_quantizing_again_is_harmless_or_refused(options):
    model = quantized_mlp(**options)
    weight = model[0].weight
    quantize_(model, "int8", **options)
    others = [("fp8", options), *(("int8", other) for other in FORMATS if other != options)]
    for kind, other in others:
        with pytest.raises(ValueError, match=r"0\.weight is already quantized"):
            quantize_(model, kind, **other)
    assert model[0].weight is weight


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused_by_name(value):
    model = mlp()
    model[2].weight.data[1, 1] = value
    with pytest.raises(ValueError, match=r"2\.weight.*NaN or Inf"):
        quantize_(model, "fp8")
    assert type(model[0].weight) is nn.Parameter


def test_all_that_a_frozen_model_still_trains_stays_float():
    model = mlp().requires_grad_(False).append(nn.Linear(5, 2, bias=False))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"3\.weight.*nothing would be left to train"):
            quantize_(model, "int8")
        assert [type(model[i].weight) is nn.Parameter for i in (0, 2, 3)] == [False, False, True]
    quantize_(model, "int8", filter_fn=lambda layer, name: True)
    assert not model[3].weight.requires_grad


def test_freezing_more_of_a_partly_frozen_model_warns():
    model = mlp()
    model[0].requires_grad_(False)
    with pytest.warns(UserWarning, match=r"freezes 1 trainable.*2\.weight"):
        quantize_(model, "int8")
    assert torch.equal(model(X), quantized_mlp()(X))


def test_an_optimizer_cannot_step_a_frozen_weight():
    model = quantized_mlp().requires_grad_()
    model(X).sum().backward()
    with pytest.raises(NotImplementedError, match="not supported"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize("training", [False, True])
def test_assigning_to_data_replaces_the_values(training):
    model, other = quantized_mlp(training=training), quantized_mlp(seed=1, training=training)
    for param, new in zip(model.parameters(), other.parameters(), strict=True):
        param.data = new.data.double()
    assert torch.equal(model(X.double()), other.double()(X.double()))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'int8' or 'fp8'"):
        quantize_(mlp(), "int4")
    with pytest.raises(NotImplementedError, match=r"not supported under FSDP1.*fully_shard"):
        quantize_(mlp(), "int8", training=True, for_fsdp1=True)
    for layer in (nn.LazyLinear(3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))):
        with pytest.raises(ValueError, match="computed or not yet initialized"):
            quantize_(layer, "int8")
    with pytest.raises(ValueError, match="not a plain float matrix"):
        quantize_(nn.Linear(3, 3, dtype=torch.complex64), "int8")


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_every_format_computes_the_same_in_every_mode(kind, options):
    expected = quantized_mlp(kind)(X)
    model = quantized_mlp(kind, **options)
    assert 0 < (expected - mlp()(X)).norm() < 0.1 * expected.norm()
    assert torch.equal(copy.deepcopy(model)(X), expected)
    with torch.inference_mode():
        assert torch.equal(model(X), expected)
        assert torch.equal(quantized_mlp(kind, **options)(X), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(X), expected.bfloat16(), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_backward_keeps_no_dequantized_weight(options):
    layer = nn.Linear(64, 48)
    quantize_(layer, "int8", **options)
    saved = []
    x = torch.ones(2, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x).sum().backward()
    (kept,) = [tensor for tensor in saved if tensor.numel() > x.numel()]
    own = layer.weight if "for_fsdp1" in options else layer.weight.parts[0]
    assert kept.parts[0].untyped_storage().data_ptr() == own.untyped_storage().data_ptr()


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_compiled_matches_eager(options):
    torch.compiler.reset()
    model = quantized_mlp("fp8", **options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph="for_fsdp1" not in options)
    trainable = [p for p in model.parameters() if p.requires_grad]
    for x in (X, X[:2]):
        grads = [torch.autograd.grad(net(x).square().sum(), trainable) for net in (compiled, model)]
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_master_weights_step_as_floats_do(options):
    model, plain = quantized_mlp(training=True), mlp()
    model(X).square().sum().backward()
    for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
        twin.grad = param.grad.clone()
    for net in (model, plain):
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        torch.optim.AdamW(net.parameters(), **options).step()
    assert not torch.equal(model[0].weight.dequantize(), mlp()[0].weight)
    assert torch.equal(model[0].weight.dequantize(), plain[0].weight)


@pytest.mark.parametrize("training", [False, True])
def test_a_fused_layer_cannot_skip_quantization(training):
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    quantize_(layer, "int8", training=training)
    expected = layer(X[None])
    layer.eval()
    with torch.no_grad():
        with pytest.raises(NotImplementedError, match="not supported"):
            layer(X[None])
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            torch.testing.assert_close(layer(X[None]), expected)
        finally:
            torch.backends.mha.set_fastpath_enabled(True)


def test_master_weights_can_be_initialized_and_measured():
    model = quantized_mlp(training=True)
    torch.manual_seed(1)
    model[0].reset_parameters()
    assert torch.equal(model[0].weight.dequantize(), mlp(1)[0].weight)
    assert torch.equal(model[0].weight.norm(), mlp(1)[0].weight.norm())
    nn.init.trunc_normal_(model[0].weight, a=-0.5, b=0.5)
    assert 0.4 < model[0].weight.abs().max() <= 0.5


def test_a_packed_weight_computes_in_the_dtype_of_its_input():
    layer, twin = (nn.Linear(6, 4, bias=False) for _ in range(2))
    twin.load_state_dict(layer.state_dict())
    quantize_(layer, "int8", for_fsdp1=True)
    quantize_(twin, "int8")
    assert torch.equal(layer(X.bfloat16()), twin.bfloat16()(X.bfloat16()))


def test_a_diverged_master_weight_shows_in_the_output():
    model = quantized_mlp(training=True)
    model[2].weight.data[1, :1].fill_(torch.inf)
    assert model(X).isnan().any(0).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("assign", [False, True])
def test_loading_floats_or_master_weights_quantizes_them(assign):
    for source in (mlp(), quantized_mlp(training=True)):
        model = quantized_mlp(seed=1)
        model.load_state_dict(source.state_dict(), assign=assign)
        assert torch.equal(model(X), quantized_mlp()(X))


def test_damaged_packed_weights_are_refused():
    with pytest.raises(NotImplementedError, match=r"FSDP1.*not supported"):
        quantized_mlp(for_fsdp1=True).half()(X.half())
    with pytest.raises(ValueError, match="no longer holds a packed int8"):
        quantized_mlp(for_fsdp1=True).bfloat16().float()(X)
    model = quantized_mlp(for_fsdp1=True)
    model.load_state_dict(quantized_mlp("fp8", for_fsdp1=True).state_dict())
    with pytest.raises(ValueError, match="no longer holds a packed int8"):
        model(X)
    model.load_state_dict(quantized_mlp(for_fsdp1=True).state_dict())
    assert torch.equal(model(X), quantized_mlp()(X))


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_checkpoint_of_format_1_still_opens(kind, options):
    """The file holds state dicts of `quantized_mlp`, and its output on X. Never regenerate it."""
    checkpoint = torch.load(FIXTURE, weights_only=True)[kind]
    model = quantized_mlp(kind, seed=1, **options)
    model.load_state_dict(checkpoint[next(iter(options), "frozen")])
    torch.testing.assert_close(model(X), checkpoint["output"])


def test_a_stored_parameter_stays_one():
    file = io.BytesIO()
    torch.save(quantized_mlp(training=True)[0].weight, file)
    weight = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="meta")
    assert isinstance(weight, nn.Parameter) and weight.requires_grad and weight.is_meta


def test_unknown_and_damaged_records_are_refused():
    fields = stored.record(quantized_mlp()[0].weight)
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        stored.rebuild({**fields, "version": 2})
    for damage in ({"scales": fields["scales"][:1]}, {"kind": "int4"}, {"codes": None}):
        with pytest.raises(ValueError, match="damaged"):
            stored.rebuild({**fields, **damage})


def test_it_imports_without_the_harness_or_a_backend():
    script = "import sys, qfsdp_matrix.native; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = {"pandas", "pydantic", "torchao", "bitsandbytes", "modelopt", "qfsdp_cases"}
    assert not (unwanted | {"transformers", "peft"}) & set(modules)
    ours = {name.split(".")[1] for name in modules if name.startswith("qfsdp_matrix.")}
    assert ours <= {"native", "adapter"}  # the package's own __init__ names the plug-in API
