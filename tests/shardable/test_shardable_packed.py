"""Published checkpoints, kept packed, against the library's own dequantized load."""

import copy
import pickle
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from shardable_models import assert_same
from shardable_published import AUTO, KINDS, dequantized, publish
from shardable_transformers import TOKENS, adapted, logits, train

from qfsdp_matrix import shardable
from qfsdp_matrix.shardable.packed.tensor import Packed

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("published")


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def under_fix(path, **options):
    with shardable.enable():
        return AUTO.from_pretrained(path, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_saves_as_the_dequantized_model_does(root, tmp_path, kind):
    path = publish(root, kind)
    # transformers dequantizes compressed experts only to bfloat16. Its FP8Experts sum in float32.
    options = FLOAT32 if kind == "fp8+experts" else {}
    packed, floats = shardable.from_pretrained(AUTO, path, **options), dequantized(path, **options)
    held = sum(p.nbytes for p in under_fix(path).state_dict().values())
    assert held < 1.05 * sum(tensor.nbytes for tensor in tensors_in(path).values())
    packed, floats = adapted(packed), adapted(floats)
    assert train(packed, 3) == train(floats, 3)

    shardable.save_pretrained(packed, tmp_path / "base")
    given, saved = tensors_in(path), tensors_in(tmp_path / "base")
    assert given.keys() == saved.keys()
    for key, value in given.items():
        assert torch.equal(saved[key].float(), value.float()), key
        assert saved[key].dtype in (value.dtype, torch.float32)
    again = peft.PeftModel.from_pretrained(
        dequantized(tmp_path / "base", **options), tmp_path / "base" / "adapter"
    )
    assert_same(logits(again), logits(packed))

    shardable.save_pretrained(packed, tmp_path / "merged", merge=True)
    merged = AUTO.from_pretrained(tmp_path / "merged")
    assert_same(dict(merged.state_dict()), dict(floats.merge_and_unload().state_dict()))


@pytest.mark.parametrize("kind", ["fp8", "W4A16", "NVFP4A16", "mxfp4"])
def test_it_is_exact_in_a_wider_dtype_than_the_files_and_under_autocast(root, kind):
    path = publish(root, kind)
    models = adapted(under_fix(path, **FLOAT32)), adapted(dequantized(path, **FLOAT32))
    assert train(models[0]) == train(models[1])
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert train(models[0]) == train(models[1])


def test_nvfp4_experts_keep_their_global_scales(root):
    """transformers' own dequantizing drops those, so this compares with another format."""
    paths = (publish(root, f"{kind}+experts") for kind in ("NVFP4A16", "FP8_DYNAMIC"))
    coarse, fine = (under_fix(path).model.layers[0].mlp.experts.gate_up_proj for path in paths)
    assert (coarse - fine).float().norm() < 0.12 * fine.float().norm()


@pytest.mark.parametrize("kind", ["W4A16", "mxfp4", "fp8+experts"])
def test_no_decoded_weight_is_kept_for_the_backward(root, kind):
    def largest_saved(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            adapted(model).train()(TOKENS)
        return max(sizes)

    path = publish(root, kind)
    smallest = 128 * 128
    # gpt-oss's attention is float, and of that size.
    assert largest_saved(under_fix(path)) < smallest + (kind == "mxfp4")
    assert largest_saved(dequantized(path)) > smallest


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("W8A8", {"use_dora": True}),
        ("fp8", {"use_dora": True}),
        ("mxfp4", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    ],
)
def test_adapters_that_read_the_weight_get_its_values(root, kind, options):
    path = publish(root, kind)
    packed = adapted(shardable.from_pretrained(AUTO, path, **FLOAT32), **options)
    floats = adapted(dequantized(path, **FLOAT32), **options)
    assert train(packed) == pytest.approx(train(floats), rel=1e-5)
    merged = dict(shardable.float_weights(packed))
    torch.testing.assert_close(
        merged, dict(floats.merge_and_unload().state_dict()), atol=1e-4, rtol=0
    )


def test_what_would_change_a_packed_weight_raises(root):
    model = adapted(under_fix(publish(root, "W4A16")))
    with pytest.raises(NotImplementedError, match="merge=True"):
        model.merge_and_unload()
    with pytest.raises(NotImplementedError, match="prepare_"):
        model.model.model.layers[0].mlp.up_proj.weight.chunk(2)
    with pytest.raises(NotImplementedError, match="Training a packed weight"):
        train(model.requires_grad_(True))


@pytest.mark.parametrize("kind", ["W8A8", "W4A16+experts", "mxfp4"])
def test_an_unsharded_model_is_copied_saved_and_loaded_as_any_other(root, tmp_path, kind):
    model = under_fix(publish(root, kind))
    expected = logits(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(logits(twin), expected)
    other = under_fix(publish(root, kind, seed=1))
    other.load_state_dict(model.state_dict())
    assert_same(logits(other), expected)
    prepared = shardable.from_pretrained(AUTO, publish(root, kind, seed=1))
    shardable.load_full_state_dict_(prepared, model.state_dict())
    assert_same(logits(prepared), expected)
    model.save_pretrained(tmp_path)
    assert_same(logits(dequantized(tmp_path)), expected)
    floats = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    assert logits(floats).dtype == torch.float32


@pytest.mark.parametrize("kind", ["fp8", "W4A16", "mxfp4"])
def test_a_full_fine_tune_is_stopped_and_its_advice_holds(root, kind):
    path = publish(root, kind)
    model = under_fix(path)
    model.gradient_checkpointing_enable()  # with which a backward would run, and train nothing
    with pytest.raises(NotImplementedError, match=r"full fine-tune .* dequantize=True"):
        model.train()(TOKENS)
    model.eval()(TOKENS)
    with shardable.enable():
        floats = dequantized(path)
    assert not any(isinstance(p, Packed) for p in floats.parameters())
    first, second = train(floats)
    assert second != first


def test_a_trained_prompt_is_no_full_fine_tune(root):
    def tuned(model):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return peft.get_peft_model(model, config)

    path = publish(root, "W4A16")
    assert train(tuned(under_fix(path))) == train(tuned(dequantized(path)))


def test_without_fix_a_load_is_left_to_the_library(root):
    shardable.from_pretrained(AUTO, publish(root, "mxfp4"))
    model = AUTO.from_pretrained(publish(root, "mxfp4"))
    assert not any(isinstance(p, Packed) for p in model.parameters())


def test_prepare_takes_what_compressed_tensors_has_loaded(root):
    path = publish(root, "W4A16")
    model = adapted(shardable.prepare_(AUTO.from_pretrained(path)))
    assert train(model) == train(adapted(dequantized(path)))


@pytest.fixture
def fp8_kernels(monkeypatch):
    """As on a new GPU, where transformers keeps its own layers."""
    from transformers.integrations import finegrained_fp8
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    from qfsdp_adapters.transformers import emulate_the_kernel

    for owner, name in (
        (finegrained_fp8, "load_finegrained_fp8_kernel"),
        (FineGrainedFP8HfQuantizer, "validate_environment"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    emulate_the_kernel("cpu")


@pytest.mark.parametrize("kind", ["fp8", "fp8+experts"])
def test_a_fresh_fp8_model_is_prepared_and_merged(root, tmp_path, fp8_kernels, kind):
    path = publish(root, kind)
    model = shardable.prepare_(AUTO.from_pretrained(path, **FLOAT32))
    assert not isinstance(model.model.layers[0].self_attn.q_proj.weight, Packed)
    with pytest.raises(NotImplementedError, match="full fine-tune"):
        model.train()(TOKENS)
    shardable.save_pretrained(model, tmp_path, merge=True)
    floats = dequantized(path, **FLOAT32)
    assert_same(dict(AUTO.from_pretrained(tmp_path).state_dict()), dict(floats.state_dict()))
    torch.testing.assert_close(logits(model), logits(floats), atol=1e-4, rtol=1e-4)


def test_a_job_that_means_to_train_fp8_weights_is_not_frozen(root, fp8_kernels):
    model = AUTO.from_pretrained(publish(root, "fp8"))
    model.get_input_embeddings().requires_grad_(False)
    with pytest.raises(NotImplementedError, match="is trainable"):
        shardable.prepare_(model)
    assert model.model.norm.weight.requires_grad


def test_prepare_takes_gpt_oss_as_a_gpu_loads_it(root):
    """transformers' own classes, around stand-ins for Triton's tensors."""
    from transformers.integrations import mxfp4

    def swizzled(tensor):
        layout = SimpleNamespace(unswizzle_data=lambda data: data.flip(-1))
        return SimpleNamespace(storage=SimpleNamespace(data=tensor.mT.flip(-1), layout=layout))

    path = publish(root, "mxfp4")
    model, stored = dequantized(path), tensors_in(path)
    for index, block in enumerate(model.model.layers):
        experts = mxfp4.Mxfp4GptOssExperts(model.config)
        for name in "gate_up_proj", "down_proj":
            key = f"model.layers.{index}.mlp.experts.{name}"
            delattr(experts, name)
            setattr(experts, name, swizzled(stored[f"{key}_blocks"].flatten(2)))
            precision = SimpleNamespace(weight_scale=swizzled(stored[f"{key}_scales"]))
            setattr(experts, f"{name}_precision_config", precision)
            getattr(experts, f"{name}_bias").data = stored[f"{key}_bias"].float()
        block.mlp = mxfp4.Mxfp4GptOssMLP(block.mlp.router, experts)
    model = shardable.prepare_(model)
    assert_same(
        dict(sorted(shardable.full_state_dict(model).items())), dict(sorted(stored.items()))
    )
    assert train(adapted(model)) == train(adapted(dequantized(path)))


def test_experts_that_transformers_loads_in_part_are_not_saved_as_whole(root, tmp_path):
    model = shardable.from_pretrained(AUTO, publish(root, "FP8+experts"))  # static activations
    with pytest.raises(NotImplementedError, match="merge=True"):
        shardable.save_pretrained(model, tmp_path)
    shardable.save_pretrained(model, tmp_path, merge=True)
    assert isinstance(AUTO.from_pretrained(tmp_path), transformers.Qwen3MoeForCausalLM)


@pytest.mark.slow
def test_compiled_blocks_train_alike(root):
    path = publish(root, "W4A16")
    model = adapted(shardable.from_pretrained(AUTO, path, **FLOAT32))
    for block in model.model.model.layers:
        block.compile(backend="aot_eager")
    assert train(model) == pytest.approx(train(adapted(dequantized(path, **FLOAT32))), rel=1e-5)
