"""All that `shardable` knows of transformers' insides. Tested on transformers 5.27.

Nothing here imports transformers unless it is given one of its models.
"""

import contextlib
import copy
import json
import os
from collections.abc import Collection, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn

from . import adapters, libraries
from .layer import Layer

_TORCHAO_NAMES = "tensor_names"


def is_model(module: nn.Module) -> bool:
    return libraries.is_a(module, "transformers", "PreTrainedModel")


def saves_only_adapters(model: nn.Module) -> bool:
    """As it does after its own `add_adapter` or `load_adapter`."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def model_class(model: nn.Module) -> Any:
    """Not the subclass that `fully_shard` makes."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))


def skeleton(model: Any, quantized: bool) -> Any:
    """On the meta device, the model that `from_pretrained` would build from a saved config."""
    config = copy.deepcopy(model.config)
    if not quantized:
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
    with torch.device("meta"):
        empty = model_class(model)(config)
        if quantized:
            quantizer = copy.deepcopy(model.hf_quantizer)
            quantizer.preprocess_model(model=empty, dtype=config.dtype, device_map=None)
    return empty


def check_loadable(model: Any, layers: Collection[Layer]) -> None:
    """Raise unless `from_pretrained` would put each quantized layer back where it is."""

    def refuse(what: str, reason: str) -> NoReturn:
        raise NotImplementedError(
            f"Saving {what} in its quantized format is not supported: {reason}. Save a float model "
            "with shardable.save_pretrained(model, folder, merge=True), or take the library's "
            "tensors from shardable.full_state_dict."
        )

    if not layers:
        return
    quantizer, first = getattr(model, "hf_quantizer", None), next(iter(layers)).label
    if quantizer is None:
        refuse(first, "transformers did not quantize it, and has no config to load it by")
    if not quantizer.is_serializable():
        refuse(first, f"transformers cannot save what its {type(quantizer).__name__} makes")
    expected = dict(skeleton(model, quantized=True).named_modules(remove_duplicate=False))
    by_module = {layer.module: layer for layer in layers}
    for path, module in adapters.base_modules(model):
        theirs = type(expected.get(path)).__name__
        if module in by_module and type(module).__name__.removeprefix("FSDP") != theirs:
            refuse(by_module[module].label, f"transformers would load it as a plain {theirs}")


@contextlib.contextmanager
def saving(model: Any, state: dict[str, Any]) -> Iterator[None]:
    """transformers ignores a quantized model's `state_dict` argument, and asks the model.

    It also tries to reverse the steps by which it read a quantized checkpoint, which raises.
    """
    changed: dict[str, Any] = {"state_dict": lambda *args, **kwargs: dict(state)}
    if conversions := getattr(model, "_weight_conversions", None):
        changed["_weight_conversions"] = [c for c in conversions if not _is_a_quantizers(c)]
    with mock.patch.dict(vars(model), changed):
        yield


def _is_a_quantizers(conversion: Any) -> bool:
    return any(hasattr(step, "hf_quantizer") for step in getattr(conversion, "operations", ()))


def as_in_a_file(
    model: Any, state: dict[str, Tensor], metadata: dict[str, str]
) -> dict[str, Tensor]:
    """Whole blocks of a state dict, as `save_pretrained` would write them. Adds to `metadata`."""
    from transformers.core_model_loading import revert_weight_conversion

    left_out = getattr(model, "_keys_to_ignore_on_save", None) or ()
    state = {key: value for key, value in state.items() if key not in left_out}
    with saving(model, state):
        if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
            stored, more = quantizer.get_state_dict_and_metadata(model)
            state = state if stored is None else stored
            if _TORCHAO_NAMES in more:  # only the last file's list is read
                earlier = json.loads(metadata.get(_TORCHAO_NAMES, "[]"))
                more[_TORCHAO_NAMES] = json.dumps(earlier + json.loads(more[_TORCHAO_NAMES]))
            metadata |= more
        return revert_weight_conversion(model, state)  # type: ignore[no-any-return]


def undo_conversions(model: nn.Module, given: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Give `given` the entries of `wanted` that `save_pretrained` has renamed or split.

    transformers is asked where it would write each element, and the elements are read from there.
    """
    base = adapters.base_model(model)
    if not is_model(base):
        return
    from transformers.core_model_loading import revert_weight_conversion

    for key, value in wanted.items():
        if key in given or type(value) is not Tensor:
            continue
        positions = torch.arange(value.numel()).view(value.shape)
        with saving(base, {}):
            pieces = revert_weight_conversion(base, {key: positions})
        if all(getattr(given.get(n), "shape", None) == piece.shape for n, piece in pieces.items()):
            given[key] = torch.empty_like(value)
            for name, piece in pieces.items():
                given[key].view(-1)[piece] = given.pop(name).to("cpu", value.dtype)


@contextlib.contextmanager
def loading_one_weight_at_a_time() -> Iterator[None]:
    """Otherwise it reads a quantized checkpoint ahead, and reserves GPU memory for all of it."""
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch("transformers.modeling_utils.caching_allocator_warmup"),
    ):
        yield


def mark_loaded(tensor: Any) -> None:
    """Or transformers would initialize it."""
    tensor._is_hf_initialized = True
