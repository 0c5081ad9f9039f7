"""A small Wan transformer, which diffusers loads and quantizes, and gives adapters to."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import peft
import torch
from torch import Tensor, nn

from qfsdp_matrix import Unsupported

from ..kit import lora, models
from ..kit.setups import Setup
from . import pretrained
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


def for_diffusers(config: Any) -> Any:
    """The same settings as this config of transformers has."""
    import diffusers

    if type(config).__name__ == "TorchAoConfig":
        return diffusers.TorchAoConfig(config.quant_type)
    return diffusers.BitsAndBytesConfig.from_dict(config.to_dict())


def allow_a_cpu() -> None:
    """Its bitsandbytes quantizers refuse one, and then work."""
    from diffusers.quantizers import bitsandbytes

    for quantizer in bitsandbytes.BnB4BitDiffusersQuantizer, bitsandbytes.BnB8BitDiffusersQuantizer:
        quantizer.validate_environment = lambda *args, **kwargs: None
        quantizer.update_device_map = lambda self, device_map: device_map


def _load(setup: Setup, model: Any, quantize: Callable[..., Any] | None, seed: int) -> nn.Module:
    options, is_its_own = {}, setup.recipe.stack == "diffusers"
    if quantize and setup.recipe.quantizes and not is_its_own:
        if type(config := setup.config()).__name__ not in ("TorchAoConfig", "BitsAndBytesConfig"):
            raise Unsupported("diffusers has no quantization config for this recipe")
        options["quantization_config"] = for_diffusers(config)
    if setup.process.device.type == "cpu":
        allow_a_cpu()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = type(model).from_pretrained(
            folder, torch_dtype=setup.float_dtype, disable_mmap=True, **options
        )
    model.to(setup.process.device)
    model = (quantize(model) if quantize and is_its_own else model).requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=lora.LORA_RANK, target_modules=TARGETS))
    pretrained.draw_adapters(setup, model, seed)
    return without_dropout(model)


def modify(setup: Setup) -> Setup:
    """A user's model stays, and goes through the same calls."""
    model = setup.model if setup.model.foreign else WAN
    return replace(setup, model=model, load=partial(_load, setup))
