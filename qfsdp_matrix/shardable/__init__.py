"""Makes a frozen model that any library has quantized work under FSDP. See docs/shardable.md."""

import importlib
from typing import TYPE_CHECKING, Any

from .patches import enable

if TYPE_CHECKING:
    from .backends import disable_repacking_
    from .export.state_dict import full_state_dict
    from .integrations.wrap_policy import wrap_policy
    from .loading import from_pretrained, load_full_state_dict_
    from .prepare import prepare_
    from .saving import float_weights, save_pretrained

__all__ = [
    "disable_repacking_",
    "enable",
    "float_weights",
    "from_pretrained",
    "full_state_dict",
    "load_full_state_dict_",
    "prepare_",
    "save_pretrained",
    "wrap_policy",
]

# `enable` runs before torch is imported, and in launchers, so the rest is imported on first use.
_HOMES = (
    "backends",
    "prepare",
    "export.state_dict",
    "integrations.wrap_policy",
    "loading",
    "saving",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (importlib.import_module(f".{home}", __name__) for home in _HOMES)
    globals()[name] = value = next(getattr(home, name) for home in homes if hasattr(home, name))
    return value
