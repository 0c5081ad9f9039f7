"""transformers loads a published checkpoint as trainable, though its weights cannot train."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

_IS_ADAPTED = "_shardable_is_adapted"


def freeze_if_fresh_(model: nn.Module, published: Collection[Any]) -> None:
    """If the job has not said yet what trains, nothing does until it adds adapters.

    To freeze only the quantized layers would turn a full fine-tune into one of the norms, silently.
    """
    quantized = {id(p) for layer in published for p in layer.parameters()}
    others = [p for p in model.parameters() if id(p) not in quantized and p.is_floating_point()]
    if others and all(parameter.requires_grad for parameter in others):
        freeze_(model)


def freeze_(model: nn.Module) -> None:
    model.requires_grad_(False)
    vars(model)[_IS_ADAPTED] = False
    model.register_forward_pre_hook(_refuse_to_train_nothing)


def note_adapters_(model: nn.Module) -> None:
    """They may lie outside the model, as a trained prompt does, or be turned off for a call."""
    for module in model.modules():
        if _IS_ADAPTED in vars(module):
            vars(module)[_IS_ADAPTED] = True


def _refuse_to_train_nothing(model: nn.Module, args: Any) -> None:
    if vars(model)[_IS_ADAPTED] or not (model.training and torch.is_grad_enabled()):
        return
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise NotImplementedError(
            "A full fine-tune of a quantized checkpoint is not supported: shardable has frozen "
            "this model, and no adapter trains in it. Add adapters, or load it with "
            "dequantize=True in its quantization_config. If it is meant to be frozen, call eval()."
        )
