"""Makes a frozen model that any library has quantized work under FSDP. See docs/shardable.md."""

from .folders import save_pretrained
from .full_state import full_state_dict, load_full_state_dict_
from .libraries import disable_repacking_
from .loading import from_pretrained
from .pieces import float_weights
from .prepare import prepare_
from .wrapping import wrap_policy

__all__ = [
    "disable_repacking_",
    "float_weights",
    "from_pretrained",
    "full_state_dict",
    "load_full_state_dict_",
    "prepare_",
    "save_pretrained",
    "wrap_policy",
]
