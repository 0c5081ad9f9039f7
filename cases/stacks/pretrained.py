"""Loads a model as most users do: `from_pretrained` with a quantization config, then peft."""

from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch import nn

from ..kit import lora, models
from ..kit.setups import Setup
from .dropout import without_dropout
from .reloading import reload


def _llama(tied: bool) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=models.VOCABULARY,
        hidden_size=models.WIDTH,
        intermediate_size=models.HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    model: nn.Module = transformers.LlamaForCausalLM(config)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = models.linear(layer.in_features, layer.out_features).weight.data
        elif isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight)
    return model


def llama(tied: bool) -> models.Blueprint:
    sample = models.tokens(models.VOCABULARY)
    return models.Blueprint("tied_llama" if tied else "llama", lambda: _llama(tied), sample)


def load(
    setup: Setup, model: Any, quantize: Callable[[nn.Module], nn.Module] | None, seed: int
) -> nn.Module:
    layers = model.base_model.named_modules()
    targets = {name.rpartition(".")[2] for name, m in layers if isinstance(m, nn.Linear)}
    if quantize and setup.from_checkpoint:
        model = setup.from_checkpoint(model)
    elif quantize and (config := setup.library.config()) is not None:
        model = reload(setup, model, quantization_config=config)
    elif quantize:
        model = reload(setup, model).requires_grad_(setup.library.trainable)
        # Without the head, which transformers leaves float too.
        setattr(model, model.base_model_prefix, quantize(model.base_model))
    if quantize and setup.prequantized:
        model = reload(setup, model)
    if setup.library.trainable:
        return without_dropout(model)
    adapters = peft.LoraConfig(
        r=lora.LORA_RANK, target_modules=sorted(targets), use_dora=setup.dora
    )
    adapted: nn.Module = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "magnitude" not in name:
            # Not the customary zeros, which would make half of the gradients zero in any case.
            parameter.data = setup.rounded(torch.randn(parameter.shape) * 0.05).to(parameter.device)
    return without_dropout(adapted)
