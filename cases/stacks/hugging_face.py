"""Builds a transformers decoder, encoder or mixture of experts. No remote code runs."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers import AutoQuantizationConfig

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


def with_float_head(model: Any) -> Any:
    if isinstance(head := model.get_output_embeddings(), nn.Linear):
        model.set_output_embeddings(FloatHead(head))
    return model


def saved_quantization(name: str) -> dict[str, Any] | None:
    file = transformers.utils.cached_file(name, "config.json")
    config = json.loads(Path(file).read_bytes())
    found = (config.get("text_config") or {}) | config
    return found.get("quantization_config")  # type: ignore[no-any-return]


def _whole_config(name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(name, **_OPTIONS)


def _config(name: str, layers: int | None) -> Any:
    """Of the float model or, if it also takes images or sound, of its text model."""
    whole = _whole_config(name)
    config = copy.deepcopy(getattr(whole, "text_config", None) or whole)
    if whole.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise UsageError(
            f"{whole.model_type} models take more than token ids; write a FILE.py:FACTORY for it"
        )
    vars(config).pop("quantization_config", None)
    config.use_cache = False
    if layers:
        for key, value in list(vars(config).items()):  # such as layer_types
            is_a_list = isinstance(value, list) and "layer" in key
            if is_a_list and len(value) == config.num_hidden_layers:
                is_index = value == list(range(len(value)))
                repeated = [i if is_index else value[i % len(value)] for i in range(layers)]
                setattr(config, key, repeated)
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
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # it feeds only a second output, which the checks do not read
    model.config.use_cache = False
    return without_dropout(model)


def from_config(name: str, layers: int | None) -> nn.Module:
    config = _config(name, layers)
    return _finished(_auto_class(config).from_config(config, dtype=torch.float32, **_OPTIONS))


def as_saved(name: str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """The checkpoint's text model, quantized if it was saved so."""
    whole, config = _whole_config(name), _config(name, None)
    if type(whole) is type(config):
        return _finished(
            _auto_class(config).from_pretrained(name, dtype=dtype, **_OPTIONS, **options)
        )
    load = transformers.AutoModelForImageTextToText.from_pretrained
    loaded = load(name, dtype=dtype, **_OPTIONS, **options)
    with torch.device("meta"):
        model = _auto_class(config).from_config(config, dtype=dtype, **_OPTIONS)
    decoder = next(m for m in loaded.modules() if type(m) is type(model.base_model))
    if model.base_model is model:
        return _finished(decoder)
    setattr(model, model.base_model_prefix, decoder)
    model.set_output_embeddings(loaded.get_output_embeddings())
    return _finished(model)


def _dequantized(name: str) -> nn.Module:
    """A float model that computes as the checkpoint does: each Linear is read through its calls."""
    config = AutoQuantizationConfig.from_dict(saved_quantization(name))
    if hasattr(config, "dequantize"):  # then its library does that
        config.dequantize = True
        return as_saved(name, quantization_config=config).float()  # type: ignore[no-any-return]
    saved, model = as_saved(name), from_config(name, None)
    theirs = dict(saved.named_parameters(remove_duplicate=False)) | dict(saved.named_buffers())
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            owner, _, kind = key.rpartition(".")
            if kind == "weight" and isinstance(model.get_submodule(owner), nn.Linear):
                layer, basis = saved.get_submodule(owner), torch.eye(tensor.shape[1])
                tensor.copy_((layer(basis) - layer(torch.zeros_like(basis))).T)
            else:
                tensor.copy_(theirs[key])
    return model


def fetch_weights(name: str) -> None:
    """Put the weights in the hub's cache, since the ranks do not touch the network."""
    folder = Path(name)
    if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise UsageError(f"{name} has a config and no weights; add --layers N to use random ones")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if saved_quantization(name) is None:
        as_saved(name)
    elif not folder.is_dir():  # loading it takes its backend, which only the ranks import
        from huggingface_hub import snapshot_download

        snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "pytorch_model*.bin"])


def build(name: str, layers: int | None, quantized: bool) -> nn.Module:
    """Always a float model."""
    if layers:
        return from_config(name, layers)
    return _dequantized(name) if quantized else as_saved(name)


def vocabulary(name: str) -> int:
    return int(_config(name, None).vocab_size)
