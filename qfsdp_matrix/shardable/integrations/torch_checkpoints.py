"""The whole state dicts of `torch.distributed.checkpoint.state_dict`, under `enable`.

A loop that knows nothing of us takes and gives them in its library's format.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from .. import objects, patches, torch_private
from ..core.layer import layers_of
from ..export import state_dict
from ..export.ranks import Ranks
from ..export.state_dict import State


def get_state(original: Callable[..., State], model: nn.Module, info: Any) -> State:
    state = original(model, info)
    return state_dict.in_library_format(model, state) if _converts(model, info) else state


def set_state(original: Callable[..., Any], model: nn.Module, state: State, info: Any) -> Any:
    if not _converts(model, info) or not Ranks(model).share(_has_library_weights(model, state)):
        return original(model, state, info)
    missing: list[str] = []

    def keep_the_rest(given: State, wanted: State) -> None:
        if not info.strict:
            missing.extend(key for key in wanted if key not in given)
            given.update({key: wanted[key] for key in missing})

    state_dict.load_(model, state, keep_the_rest)
    return torch_private.IncompatibleKeys(Ranks(model).share(missing), [])


def _converts(model: nn.Module, info: Any) -> bool:
    """accelerate makes these calls for its checkpoints, which have patches of their own."""
    if not (patches.is_enabled() and info.full_state_dict) or info.submodule_prefixes:
        return False
    return bool(layers_of(model)) and not hasattr(model, "_is_accelerate_prepared")


def _has_library_weights(model: nn.Module, state: State) -> bool:
    return any(
        prefix + objects.dotted(slot[:2]) in state
        for prefix, layer in state_dict.layers_by_prefix(model).items()
        for slot in layer.slots
    )
