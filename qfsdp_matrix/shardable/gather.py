"""Brings a prepared model's state to rank 0, one tensor or FSDP1 unit at a time, and back."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from . import torch_private
from .find import CHILD
from .layer import Layer, layers_of

_MARK = "layer"


class Gathered(NamedTuple):
    # The prepared model's state dict. On rank 0 its tensors are whole copies on the CPU.
    state: dict[str, Any]
    # Each prepared layer by its prefix in `state`. A layer used twice has two.
    layers: dict[str, Layer]


def is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def from_rank_0(value: Any) -> Any:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def gather(model: nn.Module) -> Gathered:
    _check_whole_model(model)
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


def scatter_(model: nn.Module, state: dict[str, Any]) -> None:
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
                whole = _broadcast(state.get(value.key), value)
                target = vars(module)[torch_private.PARAMETERS].get(name)
                if isinstance(target, DTensor):
                    mesh, placements = target.device_mesh, target.placements
                    whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                entries[key] = whole

    with _fsdp1_full_state(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(receive))
        model.load_state_dict(from_rank_0(coming))


def _check_whole_model(model: nn.Module) -> None:
    for layer in layers_of(model):
        layer.check_not_replaced()
    wrapped = torch_private.is_sharded(model) and not isinstance(model, fsdp.FSDPModule)
    inside = wrapped and not isinstance(model, FullyShardedDataParallel)
    if inside and not any(isinstance(p, DTensor) for p in model.parameters()):
        raise NotImplementedError(
            "Gathering a module from inside an FSDP unit is not supported. Pass the model that "
            "FullyShardedDataParallel returned."
        )


def _whole(tensor: Tensor) -> Tensor:
    whole = tensor.detach()
    if isinstance(whole, DTensor) and not whole.is_meta:
        # An offloaded shard has to be on the mesh's device to be gathered.
        whole = cast(DTensor, whole.to(whole.device_mesh.device_type)).full_tensor()
    if not is_rank_0():
        return torch.empty(0, dtype=whole.dtype, device="meta" if whole.is_meta else "cpu")
    return whole if whole.is_meta else whole.to("cpu", copy=True)


def _broadcast(tensor: Tensor | None, coming: _Coming) -> Tensor:
    if tensor is not None and not dist.is_initialized():
        return tensor
    device = torch.device("cpu")
    if "cpu:" not in dist.get_backend_config():
        device = torch.accelerator.current_accelerator() or device
    whole = torch.empty(coming.shape, dtype=coming.dtype, device=device)
    if tensor is not None:
        whole.copy_(tensor)
    if whole.numel():
        dist.broadcast(whole.view(-1).view(torch.uint8), src=0)  # gloo lacks some dtypes
    return whole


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
