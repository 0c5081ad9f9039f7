"""Builds a transformers decoder, encoder or mixture of experts. No remote code runs."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qfsdp_matrix.suite import UsageError

from .dropout import without_dropout

_OPTIONS: dict[str, Any] = {"trust_remote_code": False}


class FloatHead(nn.Module):
    """The output layer, hidden from the adapters: transformers leaves it unquantized too."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


def _config(name: str, layers: int | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, **_OPTIONS)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise UsageError(
            f"{config.model_type} models take more than token ids; write a FILE.py:FACTORY for it"
        )
    config.use_cache = False
    if layers:
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = [kinds[i % len(kinds)] for i in range(layers)]
        config.num_hidden_layers = layers
    return config


def _auto_class(config: Any) -> Any:
    named = config.architectures or []
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if causal and (not encoder or any("CausalLM" in name for name in named)):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _finished(model: Any) -> nn.Module:
    if isinstance(head := model.get_output_embeddings(), nn.Linear):
        model.set_output_embeddings(FloatHead(head))
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # it feeds only a second output, which the checks do not read
    return without_dropout(model)


def from_config(name: str, layers: int | None) -> nn.Module:
    config = _config(name, layers)
    return _finished(_auto_class(config).from_config(config, dtype=torch.float32, **_OPTIONS))


def _pretrained(name: str) -> nn.Module:
    config = _config(name, None)
    load = _auto_class(config).from_pretrained
    return _finished(load(name, config=config, dtype=torch.float32, **_OPTIONS))


def fetch_weights(name: str) -> None:
    """Put the weights in the hub's cache, since the ranks do not touch the network."""
    folder = Path(name)
    if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise UsageError(f"{name} has a config and no weights; add --layers N to use random ones")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _pretrained(name)


def build(name: str, layers: int | None) -> nn.Module:
    return from_config(name, layers) if layers else _pretrained(name)


def vocabulary(name: str) -> int:
    return int(_config(name, None).vocab_size)
