"""A small Wan transformer, which diffusers loads and quantizes, and gives adapters to."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import peft
import torch
from diffusers.training_utils import cast_training_params
from torch import Tensor, nn

from qfsdp_matrix import Unsupported

from ..kit import models
from ..kit.lora import LORA_RANK
from ..kit.setups import Assignment, Setup, Step
from . import pretrained, reloading
from .dropout import without_dropout

TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
_CHANNELS, _HEADS = 4, 4

diffusers.utils.logging.set_verbosity_error()


def _build() -> nn.Module:
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=_HEADS,
        attention_head_dim=models.WIDTH // _HEADS,
        in_channels=_CHANNELS,
        out_channels=_CHANNELS,
        text_dim=models.WIDTH,
        freq_dim=64,
        ffn_dim=models.HIDDEN,
        num_layers=2,
        rope_max_seq_len=8,
    )
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = models.linear(layer.in_features, layer.out_features).weight
    return model  # type: ignore[no-any-return]


def _video(generator: torch.Generator, rank: int) -> Tensor:
    return torch.randn(1, _CHANNELS, 2, 8, 8, generator=generator)


def _arguments(video: Tensor) -> Any:
    """The video's values also serve as the prompt's embedding."""
    return (video, torch.tensor([500]), video.reshape(1, -1, models.WIDTH)), {}


WAN = models.Blueprint("wan", _build, _video, arguments=_arguments)


def for_torchao(config: Any) -> Any:
    return diffusers.TorchAoConfig(config.quant_type)


def for_bitsandbytes(config: Any) -> Any:
    return diffusers.BitsAndBytesConfig.from_dict(config.to_dict())


# From a config of transformers, to diffusers' with the same settings.
_CONFIGS = {"TorchAoConfig": for_torchao, "BitsAndBytesConfig": for_bitsandbytes}


def allow_a_cpu() -> None:
    """Its bitsandbytes quantizers refuse one, and then work."""
    from diffusers.quantizers import bitsandbytes

    for quantizer in bitsandbytes.BnB4BitDiffusersQuantizer, bitsandbytes.BnB8BitDiffusersQuantizer:
        quantizer.validate_environment = lambda *args, **kwargs: None
        quantizer.update_device_map = lambda self, device_map: device_map


def with_adapters(model: Any, **options: Any) -> Any:
    model.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=LORA_RANK, target_modules=TARGETS))
    # peft may give the adapters the dtype of the weights, even float8.
    cast_training_params(model, **options)
    return model


def on_the_device(model: Any, device: torch.device) -> Any:
    return model.to(device)


def quantized(model: Any, apply_recipe: Any) -> Any:
    return apply_recipe(model)


def assignments(setup: Setup, quantize: bool = True, **own: Any) -> Iterator[Assignment]:
    """From the checkpoint `name` to the `model` with its adapters."""
    load: Step = reloading.from_pretrained
    if quantize and setup.recipe.quantizes and not setup.recipe.stack:
        if (kind := type(setup.config()).__name__) not in _CONFIGS:
            raise Unsupported("diffusers has no quantization config for this recipe")
        yield "config", _CONFIGS[kind]
        load = reloading.quantize_on_loading
    yield "model", partial(load, torch_dtype=setup.float_dtype, **own)
    yield "model", on_the_device
    if quantize and setup.recipe.stack:
        yield "model", quantized
    yield "model", partial(with_adapters, dtype=setup.float_dtype)


def _load(setup: Setup, model: Any, quantize: Callable[..., Any] | None, seed: int) -> nn.Module:
    if setup.process.device.type == "cpu":
        allow_a_cpu()
    given = {"architecture": type(model), "apply_recipe": quantize}
    given["config"] = setup.config() if quantize else None
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        steps = assignments(setup, bool(quantize), disable_mmap=True)
        model = setup.assign(steps, name=folder, **given)["model"]
    pretrained.draw_adapters(setup, model, seed)
    return without_dropout(model)


def modify(setup: Setup) -> Setup:
    """A user's model stays, and goes through the same calls."""
    model = setup.model if setup.model.foreign else WAN
    return replace(setup, model=model, load=partial(_load, setup))
