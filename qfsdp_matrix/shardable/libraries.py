"""All that `shardable` knows of particular libraries. Each is told by its classes' names."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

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


def _is(value: object, package: str, *names: str) -> bool:
    cls: type = type(value)
    return any((package, name) in _ancestry(cls) for name in names)


@functools.lru_cache(maxsize=256)
def _ancestry(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)


def _is_4bit(module: nn.Module) -> bool:
    return _is(module, "bitsandbytes", "Linear4bit", "Embedding4bit")


def _is_8bit(module: nn.Module) -> bool:
    return _is(module, "bitsandbytes", "Linear8bitLt", "Embedding8bit")


def is_quantized_layer(module: nn.Module) -> bool:
    """For layers whose weight may look like any float tensor: unquantized, or once sharded."""
    return _is_4bit(module) or _is_8bit(module)


def why_not_ready(layer: Any) -> str | None:
    """What state the layer is in and what to do about it, if its weight cannot be taken yet."""
    if not is_quantized_layer(layer):
        return None
    weight = layer.weight
    state = getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None)
    if getattr(weight, "has_fp16_weights", False):
        return "it keeps a trainable float weight. Build it with has_fp16_weights=False"
    if state is None if _is_4bit(layer) else weight.is_floating_point():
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
        if _is_4bit(module):
            disable_repacking_(module)
            state = getattr(module.weight, "quant_state", None) or module.quant_state
            module.quant_state = module.weight.quant_state = state
        elif _is(module, "bitsandbytes", "Linear8bitLt"):
            if module.weight.SCB is not None:
                module.state.SCB = module.weight.SCB
            # A deep copy leaves the codes twice, though the layer only ever needs them once.
            module.state.CB, module.state.idx = module.weight.data, None
            moved.append(module.weight)
        elif _is(module, "modelopt", "TensorQuantizer"):
            calibrator = getattr(module, "_calibrator", None)
            if calibrator is not None:
                calibrator.reset()  # its statistics are as large as the scales
    for weight in moved:  # afterwards, as tied layers have one weight
        weight.CB = weight.SCB = None


@contextlib.contextmanager
def bias_shielded(layer: nn.Module) -> Iterator[None]:
    """Give the layer a view of its bias, if it casts that by assigning to `bias.data`.

    On the parameter itself, that would cut it off from FSDP2's later gathers, with no error.
    """
    bias = layer.bias if is_quantized_layer(layer) and hasattr(layer, "bias") else None
    if not isinstance(bias, Tensor):
        yield
        return
    attributes = vars(layer)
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
    if _is_4bit(layer) and (quant_state := layer.weight.quant_state).nested:
        text = state[f"weight.quant_state.bitsandbytes__{quant_state.quant_type}"]
        offset = json.loads(bytes(text.tolist())).get("nested_offset", 0.0)
        quant_state.offset.fill_(offset)
        quant_state.state2.code.copy_(state["weight.nested_quant_map"])
    return is_quantized_layer(layer)
