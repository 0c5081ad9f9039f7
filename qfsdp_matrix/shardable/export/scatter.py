"""Loads whole tensors that only rank 0 has, one module at a time."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from ..torch_private import COMPILED, MODULES, PARAMETERS
from .ranks import Ranks


class _Coming(NamedTuple):
    """A tensor that rank 0 sends when its module's turn comes."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def scatter_(model: nn.Module, state: dict[str, Any], ranks: Ranks, strict: bool = True) -> Any:
    """`model.load_state_dict` of rank 0's `state`, whose keys name no wrapper."""
    coming = {
        key: _Coming(key, tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }

    def receive(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        children = vars(module)[MODULES]
        for key in [key for key in entries if key.startswith(prefix)]:
            name, value = key.removeprefix(prefix), entries[key]
            if COMPILED in children:  # the other wrappers put their own names in
                if not name.startswith(f"{COMPILED}."):
                    entries[f"{prefix}{COMPILED}.{name}"] = entries.pop(key)
            elif isinstance(value, _Coming) and name.partition(".")[0] not in children:
                whole = ranks.broadcast(state.get(value.key), value.shape, value.dtype)
                target = vars(module)[PARAMETERS].get(name)
                if isinstance(target, DTensor):
                    mesh, placements = target.device_mesh, target.placements
                    whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                entries[key] = whole

    with _fsdp1_full_state(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(receive))
        return model.load_state_dict(ranks.share(coming), strict=strict)


@contextlib.contextmanager
def _fsdp1_full_state(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if FullyShardedDataParallel.fsdp_modules(model):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "FSDP.state_dict_type", FutureWarning)
            full = fsdp.StateDictType.FULL_STATE_DICT
            stack.enter_context(FullyShardedDataParallel.state_dict_type(model, full))
        yield
