"""A user's diffusers model, from its own folder or its pipeline's. No remote code runs."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qfsdp_matrix.suite import UsageError

_TOKENS = 8


def find(folder: Path) -> Path | None:
    """The folder of the model that people fine-tune, if this is one of diffusers'."""
    for place in folder, folder / "transformer", folder / "unet":
        file = place / "config.json"
        if file.is_file() and "_class_name" in _config(place):
            return place
    return None


def _config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def build(folder: Path, layers: int | None, weights: bool = True) -> tuple[nn.Module, Any]:
    """The float model and an example of its inputs. With `layers`, its weights are random."""
    import diffusers

    config = _config(folder)
    if "quantization_config" in config:
        raise UsageError("this diffusers model is quantized already: give its float checkpoint")
    if (name := config["_class_name"]) not in _EXAMPLES:
        raise UsageError(
            f"the inputs of a {name} are not known, only those of {', '.join(_EXAMPLES)}."
            " Write a FILE.py:FACTORY that returns the model and an example of its inputs"
        )
    if layers and "num_layers" not in config:
        raise UsageError(f"a {name} has no num_layers for --layers to set")
    counts = {
        key: layers for key in ("num_layers", "num_single_layers") if layers and key in config
    }
    if weights and not layers:
        model = getattr(diffusers, name).from_pretrained(folder, torch_dtype=torch.float32)
    else:
        model = getattr(diffusers, name).from_config(config | counts)
    return model.train(), _EXAMPLES[name](model.config)


def _wan(config: Any) -> dict[str, Tensor]:
    frames, height, width = config.patch_size
    return {
        "hidden_states": torch.randn(1, config.in_channels, 2 * frames, 4 * height, 4 * width),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, _TOKENS, config.text_dim),
    }


def _flux(config: Any) -> dict[str, Tensor]:
    guidance = {"guidance": torch.tensor([3.5])} if config.guidance_embeds else {}
    return {
        "hidden_states": torch.randn(1, 16, config.in_channels),
        "timestep": torch.tensor([0.5]),
        "encoder_hidden_states": torch.randn(1, _TOKENS, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(_TOKENS, 3),
        **guidance,
    }


_EXAMPLES = {"WanTransformer3DModel": _wan, "FluxTransformer2DModel": _flux}
