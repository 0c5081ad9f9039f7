"""compressed-tensors, which would decompress the whole model at its first forward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..objects import is_a
from .tensor import Stored, fold_, one_expert_at_a_time_

# Each of the fused experts' weights, and how many of the checkpoint's are joined in it.
_FUSED = {"gate_up_proj": 2, "down_proj": 1}


def _decode(scheme: Any, stored: Stored) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor

    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    if scheme.format != "nvfp4-pack-quantized":
        values: Tensor = compressor.decompress(stored, scheme)["weight"]
        return values
    # The library takes about 20 bytes for each such weight, so it gets some rows at a time.
    rows = zip(stored["weight_packed"].chunk(4), stored["weight_scale"].chunk(4), strict=True)
    pieces = (stored | {"weight_packed": codes, "weight_scale": scales} for codes, scales in rows)
    return torch.cat([compressor.decompress(piece, scheme)["weight"] for piece in pieces])


def _decode_joined(scheme: Any, parts: int, stored: Stored) -> Tensor:
    pieces = zip(*(tensor.chunk(parts) for tensor in stored.values()), strict=True)
    return torch.cat([_decode(scheme, dict(zip(stored, each, strict=True))) for each in pieces])


def is_compressed(module: Any) -> bool:
    status = vars(module).get("quantization_status")
    is_layer = isinstance(module, nn.Linear | nn.Embedding)
    has_weights = is_a(status, "compressed_tensors") and module.quantization_scheme.weights
    return bool(is_layer and has_weights) and status == "compressed"


def pack_(model: Any, dtype: torch.dtype) -> None:
    """Activations stay float, as with `dequantize=True`: its rounding of them has no gradient."""
    for module in list(model.modules()):
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
        if is_compressed(module):
            _pack_layer_(module, dtype)
        elif "packed_shapes" in vars(module):
            _pack_experts_(module, dtype)
        elif "quantization_scheme" in vars(module):  # attention, for its cache
            module.quantization_enabled = False


def _pack_layer_(layer: Any, dtype: torch.dtype) -> None:
    if isinstance(layer, nn.Linear):
        shape = layer.out_features, layer.in_features
    else:
        shape = layer.num_embeddings, layer.embedding_dim
    keys = [name for name, _ in layer.named_parameters(recurse=False) if name != "bias"]
    fold_(layer, "weight", keys, partial(_decode, layer.quantization_scheme), shape, dtype)
    for name in "forward", "quantization_scheme", "quantization_status":
        vars(layer).pop(name, None)


def are_fused_experts(module: Any) -> bool:
    weights = (getattr(module, name, None) for name in _FUSED)
    is_usual = not getattr(module, "is_transposed", True)
    return is_usual and all(isinstance(weight, Tensor) and weight.ndim == 3 for weight in weights)


def expect_(experts: Any, scheme: Any, scale_dtype: torch.dtype) -> None:
    """Before loading: give the float module the file's tensors, joined as its weights are."""
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import initialize_module_for_quantization

    shapes = {}
    for name, parts in _FUSED.items():
        count, outputs, inputs = shapes[name] = getattr(experts, name).shape
        delattr(experts, name)
        one = nn.Linear(inputs, outputs // parts, bias=False, device="meta", dtype=scale_dtype)
        initialize_module_for_quantization(one, scheme, force_zero_point=False)
        compress_module(one)
        for key, tensor in one.named_parameters():
            if key.startswith("weight"):
                shape = (count, parts * len(tensor), *tensor.shape[1:])
                empty = torch.empty(shape, dtype=tensor.dtype, device="meta")
                experts.register_parameter(
                    key.replace("weight", name), nn.Parameter(empty, requires_grad=False)
                )
    experts.packed_shapes, experts.quantization_scheme = shapes, scheme
    experts._is_hf_initialized = True  # or transformers would look for the float weights


def _pack_experts_(experts: Any, dtype: torch.dtype) -> None:
    scheme, shapes = vars(experts).pop("quantization_scheme"), vars(experts).pop("packed_shapes")
    own = [key for key, _ in experts.named_parameters(recurse=False)]
    for name, parts in _FUSED.items():
        keys = [key for key in own if key.startswith(name) and not key.endswith("_bias")]
        fold_(experts, name, keys, partial(_decode_joined, scheme, parts), shapes[name], dtype)
    one_expert_at_a_time_(experts)
