"""Makes a frozen model that any library has quantized work under FSDP. See docs/shardable.md."""

from .full_state import full_state_dict, load_full_state_dict_
from .libraries import disable_repacking_
from .prepare import prepare_
from .wrapping import wrap_policy

__all__ = [
    "disable_repacking_",
    "full_state_dict",
    "load_full_state_dict_",
    "prepare_",
    "wrap_policy",
]
