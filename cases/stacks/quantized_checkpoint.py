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


def modify(setup: Setup, spec: ModelSpec, name: str) -> Setup:
    def quantized(model: nn.Module) -> Any:
        if spec.layers or hasattr(model, "disturbed"):  # other weights, in the same format
            config = AutoQuantizationConfig.from_dict(dict(spec.quantization or {}))
            return reloading.reload(setup, model, quantization_config=config)
        return hugging_face.as_saved(name, setup.float_dtype, **reloading.placement(setup))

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
