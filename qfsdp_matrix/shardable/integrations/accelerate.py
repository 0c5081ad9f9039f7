"""accelerate's sharding and saving, which `Trainer` uses. Tested on 1.11 to 1.16."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.torch_version import TorchVersion

from .. import automatic, patches
from ..core.layer import layers_of
from ..export import state_dict
from ..objects import is_a, replaced
from . import fsdp, peft


def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    models = [arg for arg in args if isinstance(arg, nn.Module)]
    if not models or accelerator.distributed_type != "FSDP":
        return original(accelerator, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        if patches.is_enabled():
            had_4bit = any(is_a(p, "bitsandbytes", "Params4bit") for p in models[0].parameters())
            removed = set().union(*(_prepare_(accelerator, model) for model in models))
            for optimizer in (arg for arg in args if isinstance(arg, torch.optim.Optimizer)):
                for group in optimizer.param_groups:
                    group["params"] = [p for p in group["params"] if id(p) not in removed]
            stack.enter_context(automatic.decided())
            if had_4bit and removed and accelerator.is_fsdp2 and _release() >= "1.13":
                # It makes the adapters float32 unless it sees 4-bit weights, and now it would not.
                stack.enter_context(replaced(accelerator.state, _mixed_precision="no"))
        if accelerator.mixed_precision != "no":
            stack.enter_context(fsdp.trained_units_are_upcast())
        return original(accelerator, *args, **kwargs)


def _release() -> TorchVersion:
    import accelerate

    return TorchVersion(accelerate.__version__)


def _prepare_(accelerator: Any, model: nn.Module) -> set[int]:
    """Gives the ids of the parameters that the model no longer has."""
    plugin = accelerator.state.fsdp_plugin
    before = {id(parameter) for parameter in model.parameters()}
    if isinstance(plugin.ignored_modules, Iterator):
        plugin.ignored_modules = list(plugin.ignored_modules)
    ignored = plugin.ignored_modules or ()
    if isinstance(ignored, str):
        ignored = [m for path, m in model.named_modules() if re.fullmatch(ignored, path)]
    sharding = automatic.Sharding(
        version=plugin.fsdp_version,
        param_dtype=getattr(plugin.mixed_precision_policy, "param_dtype", None),
        device_type=accelerator.device.type,
        ignored={id(parameter) for module in ignored for parameter in module.parameters()},
        loads_from_rank_0=bool(plugin.cpu_ram_efficient_loading or plugin.sync_module_states),
    )
    automatic.prepare_(model, sharding, has_adapters=peft.is_peft_model(model))
    return before - {id(parameter) for parameter in model.parameters()}


def save_model(
    original: Callable[..., None], accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    if not layers_of(model):
        return original(accelerator, model, *args, **kwargs)
    state = state_dict.in_library_format(
        accelerator.unwrap_model(model), accelerator.get_state_dict(model)
    )
    with replaced(accelerator, get_state_dict=lambda model: state):
        return original(accelerator, model, *args, **kwargs)
