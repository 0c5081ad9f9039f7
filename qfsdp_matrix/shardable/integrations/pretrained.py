"""The methods that transformers' and diffusers' models share, for a prepared model."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import offload
from ..core.layer import layers_of
from ..export import ranks, state_dict, wrappers
from ..export.state_dict import State
from ..objects import ancestry
from .diffusers import Diffusers
from .library import Library
from .transformers import Transformers

_LIBRARIES = (Transformers(), Diffusers())
_SECOND_NAME = ".quant_linear_module."  # peft's, for the base layer of GPTQ and AWQ


def library_of(cls: type) -> Library | None:
    """Of a model's class. An automatic class is no model, but is its library's too."""
    known = ancestry(cls)
    for library in _LIBRARIES:
        names = known.get(library.name, set())
        if library.model_base in names or (names and not issubclass(cls, nn.Module)):
            return library
    return None


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Writes the library's format. It runs no collective, since often only rank 0 calls it."""
    layers, library = layers_of(model), library_of(type(model))
    if not layers or library is None or library.saves_only_adapters(model):
        return original(model, *args, **kwargs)
    library.check_release()
    library.check_loadable(model, layers)
    call = inspect.signature(original).bind(model, *args, **kwargs)
    # diffusers has no such argument, but accelerate's users pass it all the same.
    state = call.arguments.pop("state_dict", None)
    state = call.arguments.get("kwargs", {}).pop("state_dict", state)
    if state is None and not any(layer.is_sharded for layer in layers):
        state = model.state_dict()
    elif state is not None and not (
        call.arguments.get("is_main_process", True) and ranks.is_rank_0()
    ):
        return None  # a gathered state dict is empty here, and nothing would be written
    if not state or state_dict.has_shards(state) or kwargs.get("distributed_checkpoint"):
        raise NotImplementedError(
            "save_pretrained is not supported on the shards of a prepared model. Call "
            "shardable.save_pretrained(model, folder) on every rank."
        )
    state = state_dict.in_library_format(model, state)
    _check_covers(model, state)
    with library.saving(model, state):
        return original(*call.args, **call.kwargs)


def _check_covers(model: nn.Module, state: State) -> None:
    """The library writes any state dict, and on loading fills the gaps with random numbers."""
    modules = {layer.module: layer for layer in layers_of(model)}
    prefixes = {key[: i + 1] for key in state for i, letter in enumerate(key) if letter == "."}
    named = wrappers.modules_by_prefix(model).items()
    for prefix, module in (pair for pair in named if _SECOND_NAME not in pair[0]):
        loaded_as = prefix.replace(state_dict.ADAPTED, ".")
        is_misnamed = prefix != loaded_as and prefix in prefixes
        if module in modules and (loaded_as not in prefixes or is_misnamed):
            raise NotImplementedError(
                "save_pretrained is not supported here: from_pretrained would not find "
                f"{modules[module].label} in what it wrote. For a model with adapters, or without "
                "a whole state dict, call shardable.save_pretrained(model, folder) on every rank."
            )


def num_parameters(
    original: Callable[..., int],
    model: Any,
    only_trainable: bool = False,
    *args: Any,
    **kwargs: Any,
) -> int:
    """Counts each layer's weights in place of its bytes."""
    count = original(model, only_trainable, *args, **kwargs)
    if only_trainable:
        return count
    counted = set(model.parameters())
    layers = {layer.packed(): layer for layer in layers_of(model)}  # tied ones once
    for packed, layer in layers.items():
        if packed in counted:  # under FSDP1 it is this rank's part, as for a float parameter
            count += layer.parameter_count * packed.nbytes // layer.layout.size - packed.numel()
    return count


def unless_offloading(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if offload.current() is None else None
