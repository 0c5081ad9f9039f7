"""`from_pretrained` and `save_pretrained` for native weights. Importing this registers them.

A checkpoint keeps each weight under its usual name, as the flat bytes of `packed`. transformers
skips a `quant_method` that it does not know, and would then cast codes of the weight's own shape
to floats, or initialize a weight that had another name. A wrong shape is what makes it raise.
"""

import os
from collections.abc import Collection, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, PrefixChange, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import codec, packed, shards, torch_private
from .quantize import keep_format_on_assign
from .tensor import QuantizedWeight, Rows, RowwiseTensor

__all__ = ["NativeConfig", "save_pretrained"]

_METHOD = "qfsdp_native"
_VERSION = 1


@register_quantization_config(_METHOD)
class NativeConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The `quantization_config` that makes `from_pretrained` give frozen native weights.

    Args:
        kind: "int8", or "fp8" (e4m3).
        modules_to_not_convert: Names or patterns of the layers to leave in float, in place of
            transformers' default, the head. Tied weights stay float either way.
    """

    def __init__(
        self, kind: codec.Kind = "int8", modules_to_not_convert: list[str] | None = None
    ) -> None:
        if kind not in codec.LARGEST_CODE:
            raise ValueError(f"kind must be 'int8' or 'fp8', not {kind!r}.")
        if isinstance(modules_to_not_convert, str):
            raise TypeError("modules_to_not_convert must be a list of names, not one string.")
        self.quant_method = _METHOD
        self.format_version = _VERSION
        self.kind = kind
        self.modules_to_not_convert = modules_to_not_convert

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if (version := fields.pop("format_version", _VERSION)) != _VERSION:
            raise ValueError(
                f"This checkpoint is stored in {_METHOD} format version {version}, and this "
                f"release reads version {_VERSION}. Upgrade qfsdp-matrix to load it."
            )
        return super().from_dict(fields, *args, **kwargs)


def _native_weights(model: nn.Module) -> dict[str, RowwiseTensor]:
    """This rank's part of each native weight, under every name that it has."""
    return _native_among(model.named_parameters(remove_duplicate=False))


def _native_among(named: Iterable[tuple[str, Any]]) -> dict[str, RowwiseTensor]:
    parts = ((name, torch_private.local_tensor(value)) for name, value in named)
    return {name: part for name, part in parts if isinstance(part, RowwiseTensor)}


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _byte_layout(weight: Tensor, kind: str) -> packed.Unpacker:
    return packed.Unpacker("weight", kind, tuple(weight.shape), torch.uint8)


def _sparing(names: Collection[str], conversions: list[Any]) -> list[Any]:
    """`conversions`, less those that would split, join or permute the bytes of these weights."""

    def reshapes_one(conversion: Any) -> bool:
        if not isinstance(conversion, WeightConverter):
            return False
        reverse = conversion.reverse_transform()
        return any(reverse.rename_source_key(name)[1] is not None for name in names)

    return [conversion for conversion in conversions if not reshapes_one(conversion)]


class _ToNative(ConversionOps):  # type: ignore[misc]
    """Makes each weight native as it is read, so that the float model is never held whole."""

    def __init__(self, quantizer: "_NativeQuantizer") -> None:
        # Not `hf_quantizer`: under that name, transformers stops casting the floats that pass by.
        self.quantizer = quantizer

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ToNative":
        return self  # transformers copies a converter for each weight, and they share a quantizer

    def convert(
        self, tensors: dict[str, Any], *, model: nn.Module, full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        result = {}
        for key, value in tensors.items():
            # A converter's input is keyed by its pattern, and a quantizing op's by full names.
            name = full_layer_name if self.quantizer.pre_quantized else key
            tensor = value[0] if isinstance(value, list) else value
            result[name] = self.quantizer.loaded(model, name, tensor)
        return result


@register_quantizer(_METHOD)
class _NativeQuantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: NativeConfig
    # The names of the weights that are expected to become native.
    chosen: set[str]

    quantized_element_size = 1
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise NotImplementedError(
                "A device_map that offloads is not supported for native weights. Load the model "
                "on one device, or use fully_shard with CPUOffloadPolicy."
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        skipped = self.get_modules_to_not_convert(
            model, self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
        )
        self.chosen = {
            f"{name}.weight"
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and should_convert_module(name, skipped)
        }
        self.chosen -= {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.chosen

    def get_quantize_ops(self) -> _ToNative:
        return _ToNative(self)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if not self.pre_quantized:
            return weight_conversions
        # The bytes say which weights are native: one that the float checkpoint lacked is not.
        unpack = WeightConverter(r"\.weight$", ".weight", [_ToNative(self)])
        return [*_sparing(self.chosen, weight_conversions), unpack]

    def loaded(self, model: Any, name: str, tensor: Tensor) -> Tensor:
        """What the model is to hold under `name`, given the checkpoint's `tensor`."""
        empty, kind = model.get_parameter_or_buffer(name), self.quantization_config.kind
        if isinstance(empty, DTensor):
            raise NotImplementedError(
                "Loading native weights into a model that transformers has sharded is not "
                "supported. Leave out distributed_config, and call fully_shard afterwards."
            )
        layout = _byte_layout(empty, kind)
        if self.pre_quantized and tensor.dtype == torch.uint8 and tensor.shape == (layout.nbytes,):
            # A copy of its own, not a view that keeps the checkpoint's file mapped.
            weight = layout.unpack(tensor, empty.dtype).clone()
        elif not self.pre_quantized and name in self.chosen and tensor.shape == empty.shape:
            if not shards.is_finite(tensor):
                raise ValueError(f"Cannot quantize {name}: it holds NaN or Inf.")
            parts = codec.encode(tensor, kind)
            weight = QuantizedWeight(parts, Rows(kind, tensor.size(-1)), tensor.dtype)
        else:
            # transformers checks the shape of a weight only if it is not to be quantized.
            self.chosen.discard(name)
            return tensor
        return nn.Parameter(weight, requires_grad=False)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name in _native_weights(model):
            _owner(model, name).register_load_state_dict_pre_hook(keep_format_on_assign)
        # transformers keeps the conversions that it used, to reverse them when saving.
        model._weight_conversions = [
            conversion
            for conversion in model._weight_conversions
            if not any(isinstance(op, _ToNative) for op in getattr(conversion, "operations", ()))
        ]
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters will be written
            return None, {}
        # Not by the parameters, since `shardable` gives a state dict of other tensors.
        state = _without_adapters(model, model.state_dict(keep_vars=True))
        weights, kind = _native_among(state.items()), self.quantization_config.kind
        if others := [name for name, weight in weights.items() if weight.rows.kind != kind]:
            raise ValueError(
                f"A checkpoint holds one kind, but {others[0]} is not {kind} as other weights are. "
                "Quantize them alike, or use torch.save."
            )
        conversions = getattr(model, "_weight_conversions", None)
        if conversions is None:  # what transformers reverses for a model that it did not load
            defaults = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [each for each in defaults if not isinstance(each, PrefixChange)]
        model._weight_conversions = _sparing(weights, conversions)
        # One result for all the names of a tied weight, which is how transformers finds the ties.
        distinct = {id(value): value for value in state.values()}
        stored = {identity: _stored(value) for identity, value in distinct.items()}
        return {name: stored[id(value)] for name, value in state.items()}, {}

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        names = list(_native_weights(model))
        if any(isinstance(model.get_parameter(name), DTensor) for name in names):
            raise NotImplementedError(
                "Dequantizing a sharded model is not supported. Save it, load it in one process, "
                "and dequantize it there."
            )
        holders: dict[int, list[str]] = {}
        for name in names:
            holders.setdefault(id(model.get_parameter(name)), []).append(name)
        for tied in holders.values():
            weight = model.get_parameter(tied[0])
            param = nn.Parameter(weight.detach().dequantize().to(dtype), weight.requires_grad)
            for name in tied:
                setattr(_owner(model, name), name.rpartition(".")[2], param)
        return model


def _without_adapters(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """The entries of the model that peft has wrapped, by the names that `from_pretrained` seeks.

    Under any other name a weight would be passed over, and a random one put in its place.
    """
    for name in reversed(dict(model.named_modules(remove_duplicate=False))):
        wrapper, _, role = name.rpartition(".")
        if role in ("base_layer", "original_module"):
            inner = {k: v for k, v in state.items() if k.startswith(f"{name}.")}
            if inner:
                state = {k: v for k, v in state.items() if not k.startswith(f"{wrapper}.")}
                state |= {wrapper + k.removeprefix(name): v for k, v in inner.items()}
    return state


def _stored(value: Any) -> Any:
    """A state dict's entry as safetensors is to write it: whole, and as bytes if it is native."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    if isinstance(value, DTensor):
        value = value.full_tensor().cpu()
    if isinstance(value, RowwiseTensor):
        return _byte_layout(value, value.rows.kind).join(*value.quantized().parts).cpu()
    return value


def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """`model.save_pretrained(folder, **options)`, for a transformers model after `quantize_`.

    `from_pretrained` loads the result. A `training=True` weight is saved as the frozen weight that
    it computes with. If the model is sharded, every rank must call this.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"{type(model).__name__} is not a transformers model. For a peft model, call its own "
            "save_pretrained to save the adapters, or merge_and_unload first."
        )
    weights = _native_weights(model)
    if not weights:
        raise ValueError(
            "This model has no native weight to save. Call quantize_ first, without for_fsdp1=True."
        )
    layers = {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
    layers, native = _without_adapters(model, layers), _without_adapters(model, weights)
    floats = [name.removesuffix(".weight") for name in layers if name not in native]
    kind: Any = next(iter(weights.values())).rows.kind
    config = NativeConfig(kind, floats)
    # Only for this call: transformers would refuse to cast or train a model that kept them.
    with (
        mock.patch.object(model, "hf_quantizer", _NativeQuantizer(config), create=True),
        mock.patch.object(model.config, "quantization_config", config, create=True),
    ):
        model.save_pretrained(folder, **options)
