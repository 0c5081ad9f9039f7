"""All that `shardable` knows of peft. peft itself does the merging, on a float copy of a layer."""

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from . import libraries, torch_private, units
from .torch_private import BUFFERS, PARAMETERS


def base_model(model: nn.Module) -> nn.Module:
    """The user's own model, inside whatever wraps it."""
    model = units.unwrapped(model)
    if libraries.is_a(model, "peft", "PeftModel", "PeftMixedModel"):
        return base_model(model.get_submodule("base_model"))
    if libraries.is_a(model, "peft", "BaseTuner"):
        return base_model(model.get_submodule("model"))
    return model


def is_adapted(module: nn.Module) -> bool:
    """Whether `module` is peft's, and stands in the place of one of the base model's."""
    return libraries.is_a(module, "peft", "BaseTunerLayer", "AuxiliaryTrainingWrapper")


def original(module: Any) -> nn.Module:
    is_layer = libraries.is_a(module, "peft", "BaseTunerLayer")
    inner: nn.Module = module.base_layer if is_layer else module.original_module
    return inner


def check_mergeable(model: nn.Module) -> None:
    outer: Any = units.unwrapped(model)
    if libraries.is_a(outer, "peft", "PeftModel"):
        config = outer.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise NotImplementedError(
                f"Merging {config.peft_type.value} is not supported, as it is no change to the "
                "weights. Save the adapter with peft, beside the base model."
            )
        if getattr(config, "layer_replication", None):
            raise NotImplementedError("Merging is not supported with peft's layer_replication.")


def are_on_parameters(layer: Any) -> bool:
    """Whether peft's `target_parameters` has added its step to a parametrization, for this call."""
    return any(len(chain) > 1 for chain in layer.parametrizations.values())


@contextlib.contextmanager
def applied_once(layer: Any) -> Iterator[None]:
    """Around a call of a parametrized layer, mends two faults of peft 0.22's `target_parameters`.

    With two adapted parameters, peft caches one before adapting it, so that adapter is ignored.
    And it does not recognize its own step when it comes to remove it, so each call adds another.
    """
    torch_private.uncache_parametrizations(layer)
    try:
        yield
    finally:
        for chain in layer.parametrizations.values():
            for index, step in enumerate(chain):
                if libraries.is_a(step, "peft", "_LoraFactorsProxy"):
                    from peft.tuners.lora.layer import _LoraParameterProxy

                    chain[index] = _LoraParameterProxy(0)  # a step that peft does remove


def bare_copy(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """A module like `module` that has `tensors` for its own, and neither children nor hooks."""
    twin = object.__new__(type(module))
    attributes = vars(twin)
    for name, value in vars(module).items():
        if name not in tensors:  # FSDP1 keeps its views there
            attributes[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    attributes |= vars(nn.Module()) | {"training": module.training}
    attributes[PARAMETERS] = {n: None for n, p in vars(module)[PARAMETERS].items() if p is None}
    attributes[BUFFERS] = dict(vars(module)[BUFFERS])
    torch_private.unsaved_buffers(twin).update(torch_private.unsaved_buffers(module))
    for name, tensor in tensors.items():
        if name in attributes[BUFFERS]:
            attributes[BUFFERS][name] = tensor
        else:
            attributes[PARAMETERS][name] = nn.Parameter(tensor, requires_grad=False)
    return twin


def merged(twin: Any) -> nn.Module:
    """The base layer of `twin`, a float copy of an adapted one, with the active adapters in it."""
    for module in twin.modules():
        if libraries.is_a(module, "peft", "BaseTunerLayer"):
            module.__class__ = _class_for_floats(type(module))
    merge = not twin.disable_adapters
    if hasattr(twin, "unload_and_optionally_merge_module"):
        unloaded: nn.Module = twin.unload_and_optionally_merge_module(merge, False, None)
        return unloaded
    if merge and set(twin.active_adapters) - set(twin.merged_adapters):
        twin.merge()
    return twin.get_base_layer()  # type: ignore[no-any-return]


def _class_for_floats(cls: type) -> type:
    """Each of peft's methods has its classes for floats in `layer`, and a module for each library.

    The library's class would quantize the merged weight again.
    """
    home = next(base.__module__ for base in cls.__mro__ if base.__module__.startswith("peft."))
    package, _, name = home.rpartition(".")
    if name == "layer" or not cls.__module__.startswith(("peft.", "torch.")):
        return cls
    floats = getattr(importlib.import_module(f"{package}.layer"), "Linear", None)
    if floats is None:
        raise NotImplementedError(
            f"Merging the adapters of {home} is not supported. Save the quantized model and the "
            "adapter, and have peft merge them in the dequantized model."
        )
    return floats  # type: ignore[no-any-return]


def base_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules of a base model, by the paths that they have without adapters or wrappers."""
    module = units.unwrapped(module)
    if is_adapted(module):
        yield from base_modules(original(module), path)
        return
    yield path, module
    for name, child in module.named_children():
        yield from base_modules(child, f"{path}.{name}".lstrip("."))
