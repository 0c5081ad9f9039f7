"""A user's checkpoint that is already quantized, which is tested as it is."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.quantizers import AutoQuantizationConfig

from qfsdp_matrix.suite import ModelSpec

from ..kit.lora import add_lora
from ..kit.setups import Setup
from . import hugging_face, reloading


def _with_other_weights(model: nn.Module) -> nn.Module:
    """For a format that cannot be made again with the checkpoint's own settings."""
    for tensor in {value.data_ptr(): value for value in model.state_dict().values()}.values():
        if tensor.ndim > 1:
            movable = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            movable.copy_(movable.roll(1, 0))
        elif tensor.is_floating_point():
            tensor.mul_(0.75)
    return model


def modify(setup: Setup, spec: ModelSpec, name: str) -> Setup:
    def quantized(model: nn.Module) -> Any:
        is_other = hasattr(model, "disturbed")
        if spec.layers and setup.recipe.published:
            return reloading.reload(setup, model, published=True)
        if spec.layers or (is_other and not setup.recipe.published):
            config = AutoQuantizationConfig.from_dict(dict(spec.quantization or {}))
            return reloading.reload(setup, model, quantization_config=config)
        saved = hugging_face.as_saved(name, setup.float_dtype, **reloading.placement(setup))
        return _with_other_weights(saved) if is_other else saved

    def load(model: Any, quantize: Any, seed: int) -> nn.Module:
        model = quantized(model) if quantize and setup.recipe.quantizes else model
        torch.manual_seed(seed)
        model = add_lora(hugging_face.with_float_head(model).requires_grad_(False))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = setup.rounded(parameter.data).to(setup.process.device)
        return model.train()  # type: ignore[no-any-return]

    saved = quantized if setup.recipe.quantizes else None
    return replace(setup, load=load, from_checkpoint=saved)
