"""peft's adapters. peft itself does the merging and saving, on a copy. Tested on 0.18 to 0.22."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from .. import patches, torch_private
from ..backends.packed_experts import DELTAS, is_packed
from ..core import attributes
from ..core.layer import layers_of
from ..export import folder, wrappers
from ..objects import is_a, replaced
from ..packed.freezing import note_adapters_
from ..prepare import neighbours_dtype, store_as_
from ..torch_private import MODULES, PARAMETERS


def outer_model(model: nn.Module) -> Any:
    """The user's model or peft's, inside the wrappers of torch."""
    model = wrappers.unwrapped(model)
    return outer_model(model.module) if isinstance(model, DistributedDataParallel) else model


def base_model(model: nn.Module) -> nn.Module:
    """The user's own model, inside whatever wraps it."""
    outer: nn.Module = outer_model(model)
    if is_a(outer, "peft", "PeftModel", "PeftMixedModel"):
        return base_model(outer.get_submodule("base_model"))
    if is_a(outer, "peft", "BaseTuner"):
        return base_model(outer.get_submodule("model"))
    return outer


def is_peft_model(model: nn.Module) -> bool:
    return is_a(outer_model(model), "peft", "PeftModel")


def has_adapters(model: nn.Module) -> bool:
    return is_peft_model(model) or any(map(is_adapted, model.modules()))


def is_in_our_care(model: nn.Module) -> bool:
    """Whether the mends of saving and resuming apply to `model`."""
    return bool(layers_of(model)) or (patches.is_enabled() and is_peft_model(model))


def is_adapted(module: nn.Module) -> bool:
    """Whether `module` is peft's, and stands in the place of one of the base model's."""
    return is_a(module, "peft", "BaseTunerLayer", "AuxiliaryTrainingWrapper")


def original(module: Any) -> nn.Module:
    is_layer = is_a(module, "peft", "BaseTunerLayer")
    inner: nn.Module = module.base_layer if is_layer else module.original_module
    return wrappers.unwrapped(inner)


def check_mergeable(model: nn.Module) -> None:
    outer = outer_model(model)
    if is_a(outer, "peft", "PeftModel"):
        config = outer.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise NotImplementedError(
                f"Merging {config.peft_type.value} is not supported, as it is no change to the "
                "weights. Save the adapter with peft, beside the base model."
            )
        if getattr(config, "layer_replication", None):
            raise NotImplementedError("Merging is not supported with peft's layer_replication.")


def merged(twin: Any) -> nn.Module:
    """What replaces `twin`, a float copy of an adapted module, with the adapters in it."""
    for module in twin.modules():
        if is_a(module, "peft", "BaseTunerLayer"):
            module.__class__ = _class_for_floats(type(module))
            module.quantization_backend = None
            vars(module).setdefault("fan_in_fan_out", False)  # a library's class may lack it
    return _unloaded(twin)


def _unloaded(module: Any) -> nn.Module:
    """A second adapter may lie around a module of the first, or inside it."""
    while is_adapted(module):
        merge = not module.disable_adapters
        if hasattr(module, "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(merge, False, None)
            continue
        module.base_layer = _unloaded(module.base_layer)
        if merge and set(module.active_adapters) - set(module.merged_adapters):
            module.merge()
        module = module.base_layer
    for name, child in list(module.named_children()):
        setattr(module, name, _unloaded(child))
    unloaded: nn.Module = module
    return unloaded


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
    module = wrappers.unwrapped(module)
    if is_adapted(module):
        yield from base_modules(original(module), path)
        return
    yield path, module
    for name, child in module.named_children():
        yield from base_modules(child, f"{path}.{name}".lstrip("."))


def check_no_merged_model_in(path: Path) -> None:
    if folder.holds_a_merged_model(path):
        raise ValueError(
            f"{path} holds a merged model, to which from_pretrained would add this adapter once "
            "more. Save the adapter to a folder of its own."
        )


def init_model(original: Callable[..., None], outer: Any, *args: Any, **kwargs: Any) -> None:
    original(outer, *args, **kwargs)
    note_adapters_(outer)


def save_pretrained(
    original: Callable[..., None], model: Any, save_directory: str, *args: Any, **kwargs: Any
) -> None:
    check_no_merged_model_in(Path(save_directory))
    is_given = kwargs.get("state_dict") and is_in_our_care(model)
    with fsdp1_hidden(model) if is_given else contextlib.nullcontext():
        original(model, save_directory, *args, **kwargs)


@contextlib.contextmanager
def fsdp1_hidden(model: Any) -> Iterator[None]:
    """Inside, peft finds `modules_to_save` in a whole state dict, with no collective."""
    with contextlib.ExitStack() as stack:
        if FullyShardedDataParallel.fsdp_modules(model):
            for module in list(model.base_model.modules()):
                stack.enter_context(replaced(module, **_without_fsdp1(module)))
        yield


def _without_fsdp1(module: nn.Module) -> dict[str, Any]:
    if wrappers.unwrapped(module) is not module:
        return {}
    children = vars(module)[MODULES].items()
    found: dict[str, Any] = {
        MODULES: {name: None if c is None else wrappers.unwrapped(c) for name, c in children}
    }
    if is_a(module, "peft", "ModulesToSaveWrapper"):
        found["adapter_state_dict"] = partial(_entries_of, module)
    return found


def _entries_of(wrapper: Any, adapter_name: str, state_dict: dict[str, Any]) -> dict[str, Any]:
    """peft asks an FSDP1 unit for its keys, which hangs if only rank 0 is saving."""
    prefix = f"modules_to_save.{adapter_name}."
    found = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    if not found and adapter_name in wrapper.modules_to_save:
        raise ValueError(
            "peft has not found a module of modules_to_save in the state dict. Call "
            "shardable.save_pretrained(model, folder) on every rank."
        )
    return found


def prepare_for_kbit_training(
    original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """It makes each 16-bit parameter float32. The bytes follow their neighbours, unchanged."""
    as_floats = [layer for layer in layers_of(model) if layer.layout.dtype.itemsize == 2]
    store_as_(as_floats, torch.float32)
    result = original(model, *args, **kwargs)
    if as_floats:
        store_as_(as_floats, neighbours_dtype(model, []))
    return result


def _is_carried(wrapper: Any) -> bool:
    """Whether the parameter that this `ParamWrapper` adapts is quantized and prepared."""
    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    if name in getattr(base, "parametrizations", {}):
        return attributes.LINK in vars(base.parametrizations[name])
    return attributes.LINK in vars(base) and name in vars(base)[attributes.LINK][1]


def _packed_weights(module: nn.Module) -> dict[str, Any]:
    """Those of a prepared layer, in the module's order, by which peft names their adapters."""
    _, carried = vars(module).get(attributes.LINK, (None, {}))
    names = [name for name in vars(module)[PARAMETERS] if name in carried]
    return {name: weight for name in names if is_packed(weight := getattr(module, name))}


def inject_parameters(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """peft looks for `target_parameters` among each module's own, which a prepared layer lacks."""

    def named_parameters(module: nn.Module, **options: Any) -> list[tuple[str, Any]]:
        return [*nn.Module.named_parameters(module, **options), *_packed_weights(module).items()]

    with contextlib.ExitStack() as stack:
        for module in filter(_packed_weights, tuner.model.modules()):
            stack.enter_context(
                replaced(module, named_parameters=partial(named_parameters, module))
            )
        return original(tuner, *args, **kwargs)


@contextlib.contextmanager
def activate_on_parameter(
    original: Callable[..., Any], wrapper: Any, active_adapters: list[str]
) -> Iterator[None]:
    """With two adapted parameters, peft caches one before adapting it, and so ignores its adapter.

    And it does not recognize its own step when it comes to remove it, so each call adds another.
    """
    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    if _is_carried(wrapper) and name in _packed_weights(base):
        # peft would take the weight out of its layer, which it cannot once that is sharded.
        deltas = [wrapper.get_delta_weight(a) for a in active_adapters if a in wrapper.lora_A]
        added = {name: sum(deltas)} if deltas else {}
        with replaced(base, **{DELTAS: vars(base).get(DELTAS, {}) | added}):
            yield
        return
    with original(wrapper, active_adapters):
        if not _is_carried(wrapper) or not hasattr(base, "parametrizations"):
            yield
            return
        torch_private.uncache_parametrizations(base)
        try:
            yield
        finally:
            chain = base.parametrizations[wrapper.parameter_name]
            if len(chain) > 1 and is_a(chain[-1], "peft", "_LoraFactorsProxy"):
                from peft.tuners.lora.layer import _LoraParameterProxy

                chain[len(chain) - 1] = _LoraParameterProxy(0)  # a step that peft does remove


def merge_into_parameter(
    original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any
) -> None:
    if _is_carried(wrapper):
        raise NotImplementedError(
            f"Merging an adapter into the quantized {wrapper.parameter_name} is not supported: "
            "peft would drop it. Use shardable.save_pretrained(model, folder, merge=True)."
        )
    original(wrapper, *args, **kwargs)
