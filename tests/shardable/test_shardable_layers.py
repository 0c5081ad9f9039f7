"""A prepared model in one process: the same numbers, and the library's own state dict."""

import copy
import gc
import io
import weakref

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


def test_a_weight_at_rest_still_describes_itself():
    module = shardable.prepare_(layer("bitsandbytes/nf4"))
    weight = module.weight
    assert (weight.dtype, weight.shape, weight.device.type) == (torch.uint8, (2048, 1), "cpu")
    assert (weight.requires_grad, weight.quant_state.quant_type) == (False, "nf4")
    assert type(weight).__name__ == "Params4bit"  # which is how peft tells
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


def test_compile_costs_one_graph_break_for_a_layer():
    reference, prepared = model("Subclass", depth=1), shardable.prepare_(model("Subclass", depth=1))
    graphs = []
    compiled = torch.compile(prepared[0], backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(compiled(batch()), reference(batch()))
    assert len(graphs) == 2
    assert list(shardable.full_state_dict(compiled)) == list(reference[0].state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_for_fsdp1_follows_the_frozen_parameters(dtype):
    built = model("Buffers", dtype=dtype)
    built[0].lora.double()
    shardable.prepare_(built, for_fsdp1=True)
    assert next(built[0].base.shardable.parameters()).dtype == dtype


def test_a_scale_that_the_library_does_not_save_is_warned_of():
    class Forgetful(formats.Homemade):
        def store(self, codes, scale):
            self.codes, self.scale = formats.frozen(codes), scale

    source, target = Forgetful(nn.Linear(4, 4)), shardable.prepare_(Forgetful(nn.Linear(4, 4)))
    with pytest.warns(UserWarning, match="no values for scale"):
        shardable.load_full_state_dict_(target, source.state_dict())
