"""Methods of a transformers model that would go wrong once it is prepared, set on the instance."""

from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from . import full_state, hugging_face, ranks, units
from .layer import layers_of


def install_(model: nn.Module) -> None:
    for module in model.modules():
        if hugging_face.is_model(module) and layers_of(module):
            vars(module)["save_pretrained"] = partial(_save_pretrained, module)
            vars(module)["num_parameters"] = partial(_num_parameters, module)


def _save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Writes the library's format. It runs no collective, since often only rank 0 calls it."""
    save = partial(type(model).save_pretrained, model, save_directory, is_main_process)
    layers = layers_of(model)
    if not layers or hugging_face.saves_only_adapters(model):
        return save(state_dict, *args, **options)
    hugging_face.check_loadable(model, layers)
    if state_dict is None and not any(layer.is_sharded for layer in layers):
        state_dict = model.state_dict()
    elif state_dict is not None and not (is_main_process and ranks.is_rank_0()):
        return None  # a gathered state dict is empty here, and nothing would be written
    has_shards = any(isinstance(value, DTensor) for value in (state_dict or {}).values())
    if not state_dict or has_shards or options.get("distributed_checkpoint"):
        raise NotImplementedError(
            "save_pretrained is not supported on the shards of a prepared model. Call "
            "shardable.save_pretrained(model, folder) on every rank."
        )
    state = full_state.in_library_format(model, state_dict)
    _check_covers(model, state)
    with hugging_face.saving(model, state):
        return save(state, *args, **options)


def _check_covers(model: nn.Module, state: dict[str, Any]) -> None:
    """transformers writes any state dict, and fills what is missing with random numbers."""
    modules = {layer.module: layer for layer in layers_of(model)}
    prefixes = {key[: i + 1] for key in state for i, letter in enumerate(key) if letter == "."}
    for prefix, module in units.modules_by_prefix(model).items():
        if module in modules and (prefix not in prefixes or ".base_layer." in prefix):
            raise NotImplementedError(
                "save_pretrained is not supported here: transformers would not find "
                f"{modules[module].label} in what it wrote. For a model with adapters, or without "
                "a whole state dict, call shardable.save_pretrained(model, folder) on every rank."
            )


def _num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """Counts each layer's weights in place of its bytes."""
    count: int = type(model).num_parameters(model, only_trainable, *args, **kwargs)
    if only_trainable:
        return count
    counted = set(model.parameters())
    layers = {layer.packed(): layer for layer in layers_of(model)}  # tied ones once
    for packed, layer in layers.items():
        if packed in counted:  # under FSDP1 it is this rank's part, as for a float parameter
            count += layer.parameter_count * packed.nbytes // layer.layout.size - packed.numel()
    return count
