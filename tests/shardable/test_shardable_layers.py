"""A prepared model in one process: the same numbers, and the library's own state dict."""

import copy
import gc
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import shardable_formats as formats
import torch
from shardable_models import assert_same, batch, layer, model, output_and_gradient
from torch import nn
from torch.utils.checkpoint import checkpoint

from qfsdp_matrix import shardable

KINDS = [
    *formats.FORMATS,
    "bitsandbytes/int8",
    "bitsandbytes/nf4_double_quant",
    "torchao/float8_weight_only",
    "torchao/nf4",
    "native/int8",
]
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_numbers_are_the_librarys_in_training_and_eval_mode(kind):
    reference, prepared = model(kind), shardable.prepare_(model(kind))
    assert_same(output_and_gradient(prepared, batch()), output_and_gradient(reference, batch()))
    assert_same(prepared[0].lora.a.grad, reference[0].lora.a.grad)
    with torch.no_grad():
        assert_same(prepared.eval()(batch()), reference.eval()(batch()))


@each_kind
def test_only_plain_parameters_are_left(kind):
    prepared = shardable.prepare_(model(kind))
    assert {type(parameter) for parameter in prepared.parameters()} == {nn.Parameter}
    assert [p.dtype for p in prepared[0].base.parameters()] == [torch.float32, torch.uint8]
    assert not list(prepared.buffers())
    assert "bytes" in repr(prepared)


@each_kind
def test_the_full_state_dict_is_the_librarys_and_loads_into_a_used_model(kind):
    reference = model(kind)
    state = shardable.full_state_dict(shardable.prepare_(model(kind)))
    assert_same(state, reference.state_dict())
    torch.save(state, io.BytesIO())  # refuses tensors of several dtypes in one storage

    other = model(kind, seed=1)
    other(batch())
    shardable.prepare_(other, for_fsdp1=True)(batch())
    shardable.load_full_state_dict_(other, state)
    assert_same(other(batch()), reference(batch()))
    assert_same(state, reference.state_dict())


@each_kind
def test_a_used_model_and_a_copy_take_the_checkpoint_of_a_new_one(kind):
    new, used = shardable.prepare_(model(kind)), model(kind, seed=1)
    output_and_gradient(used, batch())
    used.eval()(batch().detach())
    twin = copy.deepcopy(shardable.prepare_(used.train()))
    twin.load_state_dict(new.state_dict())
    assert_same(twin(batch()), new(batch()))
    assert not torch.equal(used(batch()), new(batch()))


@pytest.mark.parametrize("kind", ["bitsandbytes/int8", "bitsandbytes/nf4", "torchao/nf4"])
def test_the_old_weight_is_freed_without_a_collection(kind):
    module = layer(kind)
    weight = weakref.ref(module.weight)
    gc.disable()
    try:
        shardable.prepare_(module)
        assert weight() is None
    finally:
        gc.enable()


def test_aliases_travel_once():
    module = shardable.prepare_(layer("bitsandbytes/int8"))  # CB is the weight
    assert next(module.shardable.parameters()).nbytes == 64 + 64 * 64 + 4 * 64


def test_outliers_of_int8_are_no_part_of_the_layout():
    reference, prepared = layer("bitsandbytes/int8"), layer("bitsandbytes/int8")
    reference.load_state_dict(prepared.state_dict())
    names = list(shardable.prepare_(copy.deepcopy(prepared)).state_dict())
    reference.state.threshold = prepared.state.threshold = 1.0
    prepared.eval()(batch())
    assert list(shardable.prepare_(prepared).state_dict()) == names
    assert_same(prepared(batch()), reference.eval()(batch()))


def test_a_setting_that_is_changed_after_preparing_takes_effect():
    reference, prepared = (model("bitsandbytes/int8").eval() for _ in range(2))
    before = shardable.prepare_(prepared)(batch())
    reference[0].base.state.threshold = prepared[0].base.state.threshold = 1.0
    assert_same(prepared(batch()), reference(batch()))
    assert not torch.equal(prepared(batch()), before)


def test_repacking_is_turned_off():
    module = layer("bitsandbytes/nf4")
    module.support_avx512bf16_for_cpu = True
    assert not shardable.prepare_(module).support_avx512bf16_for_cpu


def _tied(seed):
    built = model("bitsandbytes/nf4", seed)
    built[1].base.weight = built[0].base.weight
    built[1].base.quant_state = built[0].base.quant_state
    return built


def test_tied_layers_share_one_parameter():
    prepared, reference = shardable.prepare_(_tied(1)), _tied(0)
    assert sum(parameter.dtype == torch.uint8 for parameter in prepared.parameters()) == 1
    shardable.load_full_state_dict_(prepared, reference.state_dict())
    assert_same(prepared(batch()), reference(batch()))
    assert_same(shardable.full_state_dict(prepared), reference.state_dict())


def test_a_layer_that_is_used_twice_is_exported_twice():
    module = layer("Buffers")
    twice = nn.Sequential(module, module)
    expected = twice.state_dict()
    assert_same(shardable.full_state_dict(shardable.prepare_(twice)), expected)


def test_calling_it_twice_changes_nothing():
    prepared = shardable.prepare_(model("Subclass"))
    before = prepared.state_dict(keep_vars=True)
    after = shardable.prepare_(prepared).state_dict(keep_vars=True)
    assert list(map(id, after.values())) == list(map(id, before.values()))


def test_masks_indices_and_counters_are_not_taken_for_weights():
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    plain[0].register_buffer("mask", torch.ones(4, 4, dtype=torch.bool))
    plain[0].register_buffer("positions", torch.arange(4)[None])
    keys = list(plain.state_dict())
    with pytest.warns(UserWarning, match="found no quantized weights"):
        shardable.prepare_(plain)
    assert list(plain.state_dict()) == keys


def test_a_weight_is_the_librarys_own_until_it_is_sharded():
    reference = layer("bitsandbytes/nf4")
    module = shardable.prepare_(copy.deepcopy(reference))
    assert isinstance(module, type(reference)) and type(module.weight) is type(reference.weight)
    assert_same(module.weight.data, reference.weight.data)
    assert_same(module.weight.quant_state.absmax, reference.weight.quant_state.absmax)
    assert module.to("meta").weight.is_meta


def test_a_trained_bias_and_scale_stay_parameters():
    def build():
        built = model("Parameters")
        built[0].base.requires_grad_(False).scale.requires_grad_()
        built[0].base.bias.requires_grad_()
        return built

    reference, prepared = build(), shardable.prepare_(build())
    for built in reference, prepared:
        output_and_gradient(built, batch())
    assert_same(prepared[0].base.scale.grad, reference[0].base.scale.grad)
    assert_same(prepared[0].base.bias.grad, reference[0].base.bias.grad)
    assert_same(shardable.full_state_dict(prepared), reference.state_dict())


def test_the_librarys_forward_hooks_see_its_tensors():
    reference = layer("Buffers")
    reference.register_forward_hook(lambda module, _, output: output * module.scale.T)
    prepared = shardable.prepare_(copy.deepcopy(reference))
    assert_same(prepared(batch()), reference(batch()))
    assert not list(prepared.buffers())


def test_recomputing_inside_a_backward_that_reads_the_layer():
    reference, prepared = model("ReadsInBackward"), shardable.prepare_(model("ReadsInBackward"))
    actual = output_and_gradient(lambda x: checkpoint(prepared, x, use_reentrant=False), batch())
    assert_same(actual, output_and_gradient(reference, batch()))


def test_an_error_in_forward_or_backward_leaves_no_view_behind():
    module = shardable.prepare_(layer("ReadsInBackward"))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        module(torch.ones(1, 3))
    output = module(batch())
    module.decode = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    assert not list(module.buffers())


def test_a_transformer_layer_stays_off_its_fast_path():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    encoder = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval().requires_grad_(False)
    quantize_(encoder, Int8WeightOnlyConfig())
    with torch.no_grad():
        expected = encoder(batch()[None])
        assert_same(shardable.prepare_(encoder)(batch()[None]), expected)


def test_inference_mode():
    reference, prepared = model("bitsandbytes/nf4"), model("bitsandbytes/nf4")
    with torch.inference_mode():
        assert_same(shardable.prepare_(prepared)(batch()), reference(batch()))
    assert_same(output_and_gradient(prepared, batch()), output_and_gradient(reference, batch()))


@pytest.mark.parametrize("kind", ["Buffers", "bitsandbytes/nf4", "torchao/int8_weight_only"])
def test_compile_has_no_graph_break_and_follows_a_load(kind):
    prepared = shardable.prepare_(model(kind, depth=1))
    torch.compiler.reset()
    compiled = torch.compile(prepared, backend="aot_eager", fullgraph=True)
    assert_same(compiled(batch()), model(kind, depth=1)(batch()))
    other = model(kind, seed=1, depth=1)
    assert list(shardable.full_state_dict(compiled)) == list(other.state_dict())
    shardable.load_full_state_dict_(compiled, other.state_dict())
    assert_same(compiled(batch()), other(batch()))


def test_a_parent_reads_its_childs_weight():
    class Parent(nn.Sequential):
        def forward(self, x):
            return nn.functional.linear(x, self[0].weight)

    parent = Parent(layer("torchao/int8_weight_only"))
    expected = output_and_gradient(parent, batch())
    assert_same(output_and_gradient(shardable.prepare_(parent), batch()), expected)


CHANGES = {
    "assigning": lambda module, new: setattr(module, "scale", new),
    "in place": lambda module, new: module.scale.copy_(new),
    "its data": lambda module, new: setattr(module.scale, "data", new),
    "the table": lambda module, new: module._buffers.update(scale=new),
}


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_sharding_reaches_the_bytes(change, called):
    reference = layer("Buffers")
    prepared = shardable.prepare_(copy.deepcopy(reference))
    parameter = next(prepared.shardable.parameters())
    for module in reference, prepared:
        module(batch())
        CHANGES[change](module, torch.full((64, 1), 0.5))
    if called:
        assert_same(prepared(batch()), reference(batch()))
    assert any(each is parameter for each in prepared.parameters())
    assert_same(prepared.state_dict(), shardable.prepare_(reference).state_dict())


def test_a_weight_that_was_kept_can_be_changed_or_put_back():
    module = shardable.prepare_(layer("Buffers"))
    before, kept = module(batch()), module.scale
    module.scale = kept * 2
    assert not torch.equal(module(batch()), before)
    module.scale = kept
    kept = module.scale
    assert_same(module(batch()), before)
    kept.data = kept * 2
    doubled = module(batch())
    assert not torch.equal(doubled, before)
    assert_same(copy.deepcopy(module)(batch()), doubled)


def test_replacing_one_of_two_tied_weights_leaves_the_other():
    reference, prepared = _tied(0), shardable.prepare_(_tied(0))
    for built in reference, prepared:
        built[1].base.weight = model("bitsandbytes/nf4", seed=1)[0].base.weight
    assert_same(prepared(batch()), reference(batch()))
    assert_same(shardable.full_state_dict(prepared), reference.state_dict())


@pytest.mark.parametrize("kind", ["bitsandbytes/int8", "torchao/int8_weight_only"])
def test_threads_call_one_model_at_once(kind):
    prepared, expected = shardable.prepare_(model(kind)), model(kind)(batch())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            outputs = list(threads.map(prepared, [batch()] * 200))
    finally:
        sys.setswitchinterval(interval)
    assert all(torch.equal(output, expected) for output in outputs)


def test_a_pickled_model_is_still_prepared():
    prepared = shardable.prepare_(model("bitsandbytes/nf4"))
    twin = pickle.loads(pickle.dumps(prepared))
    assert_same(twin(batch()), prepared(batch()))
    assert_same(twin.state_dict(), prepared.state_dict())


def test_a_default_on_the_class_does_not_hide_a_tensor():
    class WithDefault(formats.Buffers):
        scale = None

        def store(self, codes, scale):
            self.codes, self.scale = formats.frozen(codes), scale

    reference = WithDefault(nn.Linear(64, 64))
    assert_same(shardable.prepare_(copy.deepcopy(reference))(batch()), reference(batch()))


def test_what_a_call_works_out_from_the_scales_does_not_outlast_a_load():
    class Caching(formats.Buffers):
        def decode(self):
            if not hasattr(self, "inverse"):
                self.inverse = 1 / self.scale
            return self.codes / self.inverse

    used, other = (shardable.prepare_(Caching(nn.Linear(64, 64))) for _ in range(2))
    used(batch())
    used.load_state_dict(other.state_dict())
    assert_same(used(batch()), other(batch()))


@pytest.mark.parametrize("kind", [*KINDS, "hqq/int4", "torchao/mxfp8"])
def test_float_weights_compute_as_the_layer_does(kind):
    dtype = torch.bfloat16 if "mx" in kind else torch.float32
    prepared, x = shardable.prepare_(layer(kind, dtype)), batch(dtype)
    floats = nn.Linear(64, 64, dtype=dtype)
    floats.load_state_dict(dict(shardable.float_weights(prepared)), assign=True)
    tolerance = 0.1 if "mx" in kind else 1e-5  # that one quantizes its input too
    torch.testing.assert_close(floats(x), prepared(x), atol=tolerance, rtol=0)


def test_float_weights_take_in_a_scale_of_the_input():
    module = layer("torchao/int8_weight_only")
    module.weight.act_pre_scale = torch.rand(64)
    floats = dict(shardable.float_weights(shardable.prepare_(module)))
    torch.testing.assert_close(nn.functional.linear(batch(), **floats), module(batch()))


def test_an_unknown_layer_that_is_not_linear_is_not_dequantized():
    class Clipping(formats.Buffers):
        def forward(self, x):
            return super().forward(x.clamp(-2, 2))

    with pytest.raises(NotImplementedError, match="Dequantizing the model"):
        next(shardable.float_weights(shardable.prepare_(Clipping(nn.Linear(64, 64)))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_for_fsdp1_follows_the_frozen_parameters(dtype):
    built = model("Buffers", dtype=dtype)
    built[0].lora.double()
    shardable.prepare_(built, for_fsdp1=True)
    assert next(built[0].base.shardable.parameters()).dtype == dtype


def test_a_scale_that_the_library_does_not_save_is_an_error():
    class Forgetful(formats.Buffers):
        def store(self, codes, scale):
            self.codes, self.scale = formats.frozen(codes), scale

    source, target = Forgetful(nn.Linear(4, 4)), shardable.prepare_(Forgetful(nn.Linear(4, 4)))
    before = target(batch(width=4))
    with pytest.raises(ValueError, match="no values for scale"):
        shardable.load_full_state_dict_(target, source.state_dict())
    assert_same(target(batch(width=4)), before)


@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_float8_codes_beside_scales_of_one_byte(scale_dtype):
    class Microscaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randn(4, 4).to(torch.float8_e4m3fn))
            self.register_buffer("scales", torch.arange(126, 130).byte().view(scale_dtype))

        def forward(self, x):
            return x @ (self.codes.float() * self.scales.view(torch.float8_e8m0fnu).float())

    module = Microscaled()
    expected = module(batch(width=4))
    assert list(shardable.prepare_(module).buffers()) == []
    assert_same(module(batch(width=4)), expected)
