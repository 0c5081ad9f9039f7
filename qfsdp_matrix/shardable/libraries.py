"""All that `shardable` knows of particular libraries. Each is told by its classes' names."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from . import objects
from .torch_private import PARAMETERS

# Attributes that change with use, the machine or the way of loading, and not with the format.
INCIDENTAL = frozenset(
    {
        # bitsandbytes
        "compute_dtype",
        "compute_type_is_set",
        "is_training",
        "support_avx512bf16_for_cpu",
        "threshold",
        "use_pool",
        # torchao
        "kernel_preference",
        # transformers and accelerate
        "_hf_hook",
        "_is_hf_initialized",
        "source_cls",
    }
)
# What modelopt's fp8 and nvfp4 kernels work out from the scales at their first call, on a GPU.
_MODELOPT_CACHES = (
    *("_scale_a", "_scale_b"),
    *("_input_global_scale", "_weight_global_scale", "_weight_amax", "alpha"),
)


def is_a(value: object, package: str, *names: str) -> bool:
    """`isinstance` for classes of a package that need not be installed."""
    cls: type = type(value)
    return any((package, name) in _ancestry(cls) for name in names)


@functools.lru_cache(maxsize=256)
def _ancestry(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)


def _is_4bit(module: nn.Module) -> bool:
    return is_a(module, "bitsandbytes", "Linear4bit", "Embedding4bit")


def _is_8bit(module: nn.Module) -> bool:
    return is_a(module, "bitsandbytes", "Linear8bitLt", "Embedding8bit")


def is_quantized_layer(module: nn.Module) -> bool:
    """For layers whose weight may look like any float tensor: unquantized, or once sharded."""
    return _is_4bit(module) or _is_8bit(module)


def why_not_ready(layer: Any) -> str | None:
    """What state the layer is in and what to do about it, if its weight cannot be taken yet."""
    if is_a(vars(layer).get("quantization_status"), "compressed_tensors", "QuantizationStatus"):
        return (
            "compressed-tensors decompresses it at the model's first forward. Load it with "
            "run_compressed=False and shard it as a float model, or quantize that with "
            "bitsandbytes or torchao"
        )
    if not is_quantized_layer(layer):
        return None
    weight = layer.weight
    state = getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None)
    if getattr(weight, "has_fp16_weights", False):
        return "it keeps a trainable float weight. Build it with has_fp16_weights=False"
    if _is_4bit(layer):
        is_float = state is None or not getattr(weight, "bnb_quantized", True)
    else:
        is_float = weight.is_floating_point()
    if is_float:
        return "it has not been quantized yet. Move it to its device, which quantizes it, first"
    if getattr(state, "packing_format_for_cpu", False):
        return (
            "a call in eval mode has repacked its weight for this CPU. Call the model's "
            "state_dict(), which undoes that, first"
        )
    return None


def disable_repacking_(model: nn.Module) -> None:
    """Keep the layers of `model` from rewriting their weights in place, as `prepare_` does.

    bitsandbytes does so in eval mode on a CPU with AVX512-BF16, and then gives other numbers.
    Call this on an unprepared model that is to match a prepared one bit for bit.
    """
    for module in model.modules():
        if _is_4bit(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def settle_(modules: Iterable[Any]) -> None:
    """Put tensors where use would move them, and drop leftovers, so used and new models agree."""
    moved = []
    for module in modules:
        drop_caches_(module)
        if _is_4bit(module):
            disable_repacking_(module)
            state = getattr(module.weight, "quant_state", None) or module.quant_state
            module.quant_state = module.weight.quant_state = state
        elif is_a(module, "bitsandbytes", "Linear8bitLt"):
            if module.weight.SCB is not None:
                module.state.SCB = module.weight.SCB
            # A deep copy leaves the codes twice, though the layer only ever needs them once.
            module.state.CB, module.state.idx = module.weight.data, None
            moved.append(module.weight)
        elif is_a(module, "modelopt", "TensorQuantizer"):
            calibrator = getattr(module, "_calibrator", None)
            if calibrator is not None:
                calibrator.reset()  # its statistics are as large as the scales
    for weight in moved:  # afterwards, as tied layers have one weight
        weight.CB = weight.SCB = None


def drop_caches_(layer: nn.Module) -> None:
    """Forget what the layer has worked out from its scales, which a load would make stale."""
    if is_a(layer, "modelopt", "RealQuantLinear"):
        for name in _MODELOPT_CACHES:
            vars(layer).pop(name, None)


def drop_scratch_(layer: Any) -> None:
    """Forget what the last call has left beside the weight, which the next does not read."""
    if is_a(layer, "bitsandbytes", "Linear8bitLt"):
        layer.state.idx = None


def is_finished(value: Any) -> bool:
    """Whether a newly assigned value is frozen and quantized, and so needs no further step."""
    if any(tensor.requires_grad for tensor in objects.tensors(value)):
        return False
    if is_a(value, "bitsandbytes", "Params4bit"):
        return value.quant_state is not None and value.bnb_quantized
    return not (is_a(value, "bitsandbytes", "Int8Params") and value.is_floating_point())


def parameter_count(values: Mapping[Any, Any]) -> int:
    """What transformers' `num_parameters` counts for a layer's values, given by their slots."""
    count = 0
    for slot, value in values.items():
        if slot.table == PARAMETERS:
            is_4bit = is_a(value, "bitsandbytes", "Params4bit")
            count += value.nbytes * 2 if is_4bit else value.numel()
    return count


def casts_its_bias(layer: nn.Module) -> bool:
    """Whether the forward may assign to `bias.data`.

    That would cut the parameter off from FSDP2's later gathers, with no error.
    """
    return is_quantized_layer(layer) and isinstance(getattr(layer, "bias", None), Tensor)


def would_cast(layer: Any, args: tuple[Any, ...]) -> bool:
    wanted = vars(layer).get("compute_dtype") or (args[0].dtype if args else None)
    return layer.bias is not None and layer.bias.dtype != wanted


@contextlib.contextmanager
def bias_shielded(layer: Any) -> Iterator[None]:
    """Give the layer a view of its bias to cast."""
    attributes, bias = vars(layer), layer.bias
    was_there = "bias" in attributes  # FSDP1 keeps its own view there
    attributes["bias"] = bias.view_as(bias)
    try:
        yield
    finally:
        del attributes["bias"]
        attributes.update({"bias": bias} if was_there else {})


def finish_loading_(layer: Any, state: Mapping[str, Tensor]) -> bool:
    """Load what the layer saves in disguise, if its own `load_state_dict` cannot be relied on.

    bitsandbytes' ignores the scales of 4-bit weights, and refuses an int8 layer that has run.
    """
    quant_states = {}
    if _is_4bit(layer):
        quant_states["weight"] = layer.weight.quant_state
    for name, chain in getattr(layer, "parametrizations", {}).items():
        if is_a(chain[0], "bitsandbytes", "Bnb4bitParametrization"):
            quant_states[name] = chain[0].quant_state
    for name, quant_state in quant_states.items():
        if quant_state.nested:
            text = state[f"{name}.quant_state.bitsandbytes__{quant_state.quant_type}"]
            offset = json.loads(bytes(text.tolist())).get("nested_offset", 0.0)
            quant_state.offset.fill_(offset)
            quant_state.state2.code.copy_(state[f"{name}.nested_quant_map"])
    return bool(quant_states) or is_quantized_layer(layer)
