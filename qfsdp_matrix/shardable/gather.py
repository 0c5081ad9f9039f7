"""Brings a prepared model's state to rank 0, one tensor or FSDP1 unit at a time, and back."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from . import torch_private, units
from .find import CHILD
from .layer import Layer, layers_of
from .ranks import Ranks, is_rank_0

_MARK = "layer"


class Gathered(NamedTuple):
    # The prepared model's state dict. On rank 0 its tensors are whole copies on the CPU.
    state: dict[str, Any]
    # Each prepared layer by its prefix in `state`. A layer used twice has two.
    layers: dict[str, Layer]


def gather(model: nn.Module) -> Gathered:
    # id -> (value, its copy), so that what is tied is gathered once, and stays tied.
    taken: dict[int, tuple[Any, Any]] = {}

    def take(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, value in state.items():
            if key.startswith(prefix) and isinstance(value, Tensor) and id(value) not in taken:
                state[key] = whole = _whole(value)
                taken[id(whole)] = whole, whole

    def mark(carrier: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        # Wrappers rename keys on the way up. This entry goes along, and tells the final prefix.
        state[prefix + _MARK] = carrier.layer

    with _fsdp1_full_state(model), contextlib.ExitStack() as hooks:
        for layer in layers_of(model):
            hooks.enter_context(layer.carrier.register_state_dict_post_hook(mark))
        for unit in FullyShardedDataParallel.fsdp_modules(model):
            hooks.enter_context(unit.register_state_dict_post_hook(take))
        state = model.state_dict(keep_vars=True)
    layers = {}
    for key, value in list(state.items()):
        if isinstance(value, Layer):
            layers[key.removesuffix(f"{CHILD}.{_MARK}")] = state.pop(key)
        elif isinstance(value, Tensor):
            if id(value) not in taken:
                taken[id(value)] = value, _whole(value)
            state[key] = taken[id(value)][1]
    return Gathered(state, layers)


class _Coming(NamedTuple):
    """A tensor that rank 0 sends when its module's turn comes."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def scatter_(model: nn.Module, state: dict[str, Any], ranks: Ranks) -> None:
    """Load rank 0's `state`, which is whole and has the prepared model's keys."""
    coming = {
        key: _Coming(key, tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }

    def receive(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        children = vars(module)[torch_private.MODULES]
        for key, value in entries.items():
            name = key.removeprefix(prefix)
            if isinstance(value, _Coming) and name.partition(".")[0] not in children:
                whole = ranks.broadcast(state.get(value.key), value.shape, value.dtype)
                target = vars(module)[torch_private.PARAMETERS].get(name)
                if isinstance(target, DTensor):
                    mesh, placements = target.device_mesh, target.placements
                    whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                entries[key] = whole

    with _fsdp1_full_state(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(receive))
        model.load_state_dict(ranks.share(coming))


def _whole(tensor: Tensor) -> Tensor:
    whole = units.full_tensor(tensor)
    if not is_rank_0():
        return torch.empty(0, dtype=whole.dtype, device="meta" if whole.is_meta else "cpu")
    return whole if whole.is_meta else whole.to("cpu", copy=True)


@contextlib.contextmanager
def _fsdp1_full_state(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if FullyShardedDataParallel.fsdp_modules(model):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "FSDP.state_dict_type", FutureWarning)
            # Neither of its options: rank0_only keeps a copy for each replica under HSDP, and
            # offload_to_cpu crashes on a CPU.
            full = fsdp.StateDictType.FULL_STATE_DICT
            stack.enter_context(FullyShardedDataParallel.state_dict_type(model, full))
        yield
