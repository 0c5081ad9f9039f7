"""Loads a model as most users do: `from_pretrained` with a quantization config, then peft."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch import nn

from ..kit import lora, models
from ..kit.setups import Assignment, Setup
from . import reloading
from .dropout import without_dropout

_SIZES = {
    "vocab_size": models.VOCABULARY,
    "hidden_size": models.WIDTH,
    "intermediate_size": models.HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "use_cache": False,
}


def _with_our_weights(model: nn.Module) -> nn.Module:
    """transformers' own are so small that a fault in a layer would barely move the output."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if "embed" in name:
            nn.init.normal_(weight)
        elif weight.ndim == 2 and not name.endswith("bias"):
            weight.data = models.linear(weight.shape[1], weight.shape[0]).weight.data
        elif weight.ndim == 3:
            experts, outputs, inputs = weight.shape
            weight.data = models.linear(inputs, experts * outputs).weight.data.view_as(weight)
    return model


def llama(tied: bool, hidden: int = models.HIDDEN) -> models.Blueprint:
    def build() -> nn.Module:
        sizes = _SIZES | {"intermediate_size": hidden}
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=tied)
        return _with_our_weights(transformers.LlamaForCausalLM(config))

    return models.Blueprint(f"llama_{hidden}_{tied}", build, models.tokens)


# Every token goes to every expert, so that no rounding can change its route.
_EXPERTS = {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 4}


def qwen_moe(expert_width: int) -> models.Blueprint:
    def build() -> nn.Module:
        config = transformers.Qwen3MoeConfig(
            **_SIZES, **_EXPERTS, moe_intermediate_size=expert_width
        )
        return _with_our_weights(transformers.Qwen3MoeForCausalLM(config))

    return models.Blueprint(f"fused_experts_{expert_width}", build, models.tokens)


def _gpt_oss() -> nn.Module:
    config = transformers.GptOssConfig(**_SIZES, **_EXPERTS)
    return _with_our_weights(transformers.GptOssForCausalLM(config))


GPT_OSS = models.Blueprint("gpt_oss", _gpt_oss, models.tokens)


def frozen(model: Any) -> Any:
    return model.requires_grad_(False)


def quantize_all_but_the_head(model: Any, apply_recipe: Any) -> Any:
    setattr(model, model.base_model_prefix, apply_recipe(model.base_model))
    return model


def with_adapters(model: Any, adapters: Any, **options: Any) -> Any:
    return peft.get_peft_model(model, adapters, **options)


def loading(setup: Setup, **placement: Any) -> Iterator[Assignment]:
    """From the checkpoint `name` to the quantized `model`."""
    recipe, is_float = setup.recipe, not setup.prequantized
    by_config = is_float and setup.config() is not None
    load = reloading.quantize_on_loading if by_config else reloading.from_pretrained
    yield "model", partial(load, dtype=setup.float_dtype, **placement)
    if is_float and (recipe.fused_experts or not by_config):
        if not recipe.trainable:
            yield "model", frozen
        yield "model", quantize_all_but_the_head


def adapting(setup: Setup, targets: str | list[str], **own: Any) -> Iterator[Assignment]:
    if setup.recipe.trainable:
        return
    yield "adapters", partial(peft.LoraConfig, target_modules=targets, use_dora=setup.dora, **own)
    # Otherwise peft would give the adapters of a float8 weight that dtype.
    yield "model", partial(with_adapters, autocast_adapter_dtype=setup.recipe.published)


def _through_a_checkpoint(setup: Setup, model: Any, quantize: Any) -> Any:
    if setup.prequantized and not setup.recipe.published:
        model = _through_a_checkpoint(replace(setup, prequantized=False), model, quantize)
    given = {"architecture": type(model), "config": setup.config(), "apply_recipe": quantize}
    with tempfile.TemporaryDirectory() as folder:
        reloading.write(setup, model, folder, setup.recipe.published)
        steps = loading(setup, **reloading.placement(setup))
        return setup.assign(steps, name=folder, **given)["model"]


def load(
    setup: Setup, model: Any, quantize: Callable[[nn.Module], nn.Module] | None, seed: int
) -> nn.Module:
    layers = model.base_model.named_modules()
    targets = {name.rpartition(".")[2] for name, m in layers if isinstance(m, nn.Linear)}
    if quantize and setup.from_checkpoint:
        model = setup.from_checkpoint(model)
    elif quantize:
        model = _through_a_checkpoint(setup, model, quantize)
    steps = adapting(setup, sorted(targets), r=lora.LORA_RANK)
    model = setup.assign(steps, model=model)["model"]
    if not setup.recipe.trainable:
        draw_adapters(setup, model, seed)
    return without_dropout(model)


def draw_adapters(setup: Setup, adapted: nn.Module, seed: int) -> None:
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "magnitude" not in name:
            # Not the customary zeros, which would make half of the gradients zero in any case.
            drawn = setup.rounded(torch.randn(parameter.shape) * 0.05).to(parameter.device)
            parameter.data = drawn.float() if setup.recipe.published else drawn
