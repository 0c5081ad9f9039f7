"""What happens as either FSDP version takes charge of a model, and as it first runs it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from .. import automatic, notice, prepare, torch_private
from ..core.carrier import Carrier
from ..core.layer import layers_of
from ..export import wrappers
from .wrap_policy import members, wrap_policy

# One entry for each block of that name that is being run.
_upcasting: list[None] = []
_constructing: list[None] = []


@contextlib.contextmanager
def _inside(blocks: list[None]) -> Iterator[None]:
    blocks.append(None)
    try:
        yield
    finally:
        blocks.pop()


def trained_units_are_upcast() -> contextlib.AbstractContextManager[None]:
    """accelerate casts each FSDP1 unit that trains to float32, with any bytes that are in it."""
    return _inside(_upcasting)


# FSDP2.


def fully_shard(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if automatic.has_to_decide():
        mesh = kwargs.get("mesh")
        accelerator = torch.accelerator.current_accelerator()
        sharding = automatic.Sharding(
            version=2,
            param_dtype=getattr(kwargs.get("mp_policy"), "param_dtype", None),
            device_type=mesh.device_type if mesh else getattr(accelerator, "type", "cpu"),
            ignored=set(map(id, kwargs.get("ignored_params") or ())),
            groups=mesh.get_all_groups() if mesh else (None,),
        )
        for each in [module] if isinstance(module, nn.Module) else module:
            automatic.prepare_(each, sharding, has_adapters=False)
    return original(module, *args, **kwargs)


def init_fsdp2_parameter(
    original: Callable[..., None], record: Any, *args: Any, **kwargs: Any
) -> None:
    original(record, *args, **kwargs)
    if not prepare.FSDP2_TAKES_BYTES:
        torch_private.gather_as_bytes_(record, Carrier)


def start_fsdp2(original: Callable[..., None], state: Any) -> None:
    original(state)
    notice.say()
    for root in filter(layers_of, torch_private.modules_of(state)):
        root.register_state_dict_pre_hook(_before_saving)
        root.register_load_state_dict_pre_hook(_before_loading)


def _before_saving(root: Any, *ignored: Any) -> None:
    """torch.distributed.checkpoint loads into the result. A save must work on any torch."""
    if not torch_private.is_fsdp2_pass_running(root) and hasattr(root, "reset_iter_state"):
        wrappers.end_interrupted_pass_(root)


def _before_loading(root: nn.Module, *ignored: Any) -> None:
    wrappers.end_interrupted_pass_(root)


# FSDP1.


def init_fsdp1(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if _constructing:  # one of the units that the policy asks for
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    model = given["module"]
    param_dtype = getattr(given.get("mixed_precision"), "param_dtype", None)
    ignored = _ignored_by(given)
    if automatic.has_to_decide():
        sharding = automatic.Sharding(
            version=1,
            param_dtype=param_dtype,
            device_type="",
            ignored=ignored,
            loads_from_rank_0=bool(given.get("sync_module_states")),
            groups=_groups_of(given),
        )
        automatic.prepare_(model, sharding, has_adapters=False)
    if layers := [layer for layer in layers_of(model) if not layer.is_sharded]:
        # A policy casts every float parameter, so the bytes must have its dtype already.
        for_floats = [layer for layer in layers if param_dtype or layer.layout.dtype == torch.uint8]
        prepare.store_as_(for_floats, param_dtype or prepare.neighbours_dtype(model, []))
        _extend_policy_(given, ignored)
    with _inside(_constructing):
        return original(*call.args, **call.kwargs)


def start_fsdp1(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    notice.say()


def _ignored_by(given: dict[str, Any]) -> set[int]:
    """The ids of those modules and parameters."""
    found: set[int] = set()
    for name in "ignored_modules", "ignored_states":
        if given.get(name) is not None:
            given[name] = list(given[name])  # it may be a generator
            for each in given[name]:
                is_module = isinstance(each, nn.Module)
                found.update(
                    map(id, [*each.modules(), *each.parameters()] if is_module else [each])
                )
    return found


def _groups_of(given: dict[str, Any]) -> list[Any]:
    if (mesh := given.get("device_mesh")) is not None:
        return list(mesh.get_all_groups())
    group = given.get("process_group")
    return list(group) if isinstance(group, tuple) else [group]


def _extend_policy_(given: dict[str, Any], ignored: set[int]) -> None:
    """If FSDP1 would refuse or cast one of the job's own units, divide them further."""
    model = given["module"]
    if FullyShardedDataParallel.fsdp_modules(model):
        return  # it is wrapped by hand, which rules out a policy
    skipped = {module for module in model.modules() if id(module) in ignored}
    units = torch_private.fsdp1_units(given.get("auto_wrap_policy"), model, skipped) | {model}

    def is_sound(unit: nn.Module) -> bool:
        inside = list(members(unit, units))
        own = [p for m in inside for p in m.parameters(recurse=False) if id(p) not in ignored]
        trains = {parameter.requires_grad for parameter in own}
        dtypes = {parameter.dtype for parameter in own}
        if len(dtypes) > 1 or (len(trains) > 1 and not given.get("use_orig_params")):
            return False
        has_bytes = any(isinstance(member, Carrier) for member in inside)
        return not (_upcasting and has_bytes and True in trains and dtypes != {torch.float32})

    if not all(map(is_sound, units)):
        with contextlib.suppress(NotImplementedError):  # FSDP1 will then say what it cannot take
            given["auto_wrap_policy"] = wrap_policy(model, units)
