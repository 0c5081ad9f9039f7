"""`from_pretrained` and `load_full_state_dict_`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import patches
from .core import discovery
from .core.files import Store
from .export import ranks, state_dict
from .integrations import peft
from .integrations.pretrained import library_of
from .integrations.transformers import is_spread
from .offload import Offloader
from .prepare import prepare_in_


def from_pretrained(
    cls: Any, name: Any, *, for_fsdp1: bool = False, quantize_experts: bool = False, **kwargs: Any
) -> Any:
    """`cls.from_pretrained(name, **kwargs)` and then `prepare_`, for a model that fits on no rank.

    The model is returned on the CPU. Until it is sharded, its quantized bytes lie in an unlinked
    file under `offload_folder`, or else TMPDIR, or else /var/tmp. It runs no collective.

    Args:
        for_fsdp1: As for `prepare_`.
        quantize_experts: With a bitsandbytes 4-bit config, quantize fused experts too, as
            `replace_parameter_4bit` does.
    """
    _check_one_device(kwargs)
    _check_not_our_bytes(Path(name or "", kwargs.get("subfolder") or ""))
    patches.install()
    store = Store(kwargs.get("offload_folder"))
    offloader = Offloader(store, _four_bit_options(name, kwargs) if quantize_experts else None)
    with contextlib.ExitStack() as stack:
        if library := library_of(cls):
            library.check_release()
            stack.enter_context(library.loading())
        if (device := ranks.own_accelerator()) is not None:  # or every rank would use the first
            stack.enter_context(torch.accelerator.device_index(device.index))
        stack.enter_context(offloader.watching())
        loaded = cls.from_pretrained(name, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    if getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False):
        for weight in filter(discovery.is_codes, model.parameters()):
            weight.requires_grad_(False)  # a torchao checkpoint's are left trainable
    prepare_in_(store, model, for_fsdp1, None)
    nn.Module.cpu(model)  # the float parts. FSDP moves each unit to its device as it shards it
    return loaded


def load_full_state_dict_(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Load a whole state dict in place: the library's, or the prepared model's own.

    Every rank calls it, and only rank 0's `state` is read. If that does not fit the model, every
    rank raises and nothing has been changed.
    """
    base = peft.base_model(model)

    def rename(given: dict[str, Any], wanted: dict[str, Any]) -> None:
        if library := library_of(type(base)):
            library.undo_renaming(base, given, wanted)

    state_dict.load_(model, state, rename)


def _check_not_our_bytes(folder: Path) -> None:
    from safetensors import safe_open

    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            if state_dict.is_prepared_format(file.keys()):
                raise ValueError(
                    f"{path} holds a prepared model's bytes, and not its library's format. "
                    "Nothing is lost. Load the model that it came from, quantized in the same way, "
                    "and give shardable.load_full_state_dict_ the entries that "
                    "safetensors.torch.load_file reads from this folder's files."
                )


def _check_one_device(kwargs: dict[str, Any]) -> None:
    spread = is_spread(kwargs.get("device_map"))
    if spread or kwargs.get("distributed_config") is not None or kwargs.get("tp_plan") is not None:
        raise ValueError(
            "shardable.from_pretrained leaves it to FSDP to place the model. Leave out "
            "distributed_config, tp_plan and any device_map that does not name one device."
        )


def _four_bit_options(name: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `replace_parameter_4bit` that match the model's other layers."""
    from transformers import BitsAndBytesConfig, PreTrainedConfig

    hub = {k: kwargs[k] for k in ("revision", "subfolder", "token", "cache_dir") if k in kwargs}
    # As in transformers, a checkpoint's own config comes first.
    saved = PreTrainedConfig.get_config_dict(name, **hub)[0].get("quantization_config")
    config: Any = saved or kwargs.get("quantization_config")
    if isinstance(config, dict) and config.get("load_in_4bit"):
        config = BitsAndBytesConfig.from_dict(config)
    if not getattr(config, "load_in_4bit", False):
        raise ValueError("quantize_experts needs a BitsAndBytesConfig with load_in_4bit=True.")
    return {
        "quant_type": config.bnb_4bit_quant_type,
        "compress_statistics": config.bnb_4bit_use_double_quant,
    }
