"""`quantize_`: choose a model's weights, check them all, then replace them one by one."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import codec, packed, shards, torch_private, trainable
from .tensor import MasterWeight, QuantizedWeight, Rows, RowwiseTensor

# Every (module, attribute) that holds one parameter: more than one if it is tied.
Holders = list[tuple[nn.Module, str]]


def quantize_(
    model: nn.Module,
    kind: codec.Kind,
    *,
    training: bool = False,
    for_fsdp1: bool = False,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    conv1d: bool | None = None,
) -> None:
    """Quantize the weights of the `nn.Linear` layers of `model` in place, with one scale per row.

    Works before or after `fully_shard`; afterwards, every rank must call it. Weights that are
    tied stay tied. The parameters are replaced, so build the optimizer afterwards. If it raises,
    no weight has been changed. peft's adapters stay float.

    Args:
        model: Any module, or one `nn.Linear`.
        kind: "int8", or "fp8" (e4m3).
        training: Keep float master weights for the optimizer, and quantize them for each
            all-gather and product. By default only the 8-bit weights are kept, frozen.
        for_fsdp1: Pack the frozen weights so that FSDP1 can flatten them. Call before wrapping.
        filter_fn: Given each `nn.Linear` and its qualified name, says whether to quantize it.
        conv1d: Whether to treat transformers' `Conv1D`, the layer of GPT-2, as an `nn.Linear`.
            If this is not given, such layers stay float, with a warning.
    """
    if kind not in codec.LARGEST_CODE:
        raise ValueError(f"kind must be 'int8' or 'fp8', not {kind!r}.")
    _refuse_unsupported_setup(model, training, for_fsdp1)
    torch_private.reshard(model)
    sharded = torch_private.ShardedParameters(model)
    chosen = _choose(model, _describe(kind, training, for_fsdp1), filter_fn, bool(conv1d))
    if filter_fn is None and not training:
        for name in trainable.to_spare(model, {n: getattr(*h[0]) for n, h in chosen.items()}):
            del chosen[name]
    if conv1d is None:
        _warn_of_conv1d(model)
    _refuse_unsupported_weights(chosen, sharded, for_fsdp1)
    # Only holders are kept, never parameters, so each float weight is freed as it is replaced.
    for holders in chosen.values():
        if for_fsdp1:
            _pack(holders, kind)
        else:
            _wrap(holders, kind, training)
            for module, name in holders:
                sharded.adopt(module, name)


def _refuse_unsupported_setup(model: nn.Module, training: bool, for_fsdp1: bool) -> None:
    if torch_private.is_under_fsdp1(model):
        raise NotImplementedError(
            "Quantizing after wrapping is not supported under FSDP1, whose shards cut across rows. "
            "Call quantize_(model, kind, for_fsdp1=True) before wrapping, or use fully_shard."
        )
    if training and for_fsdp1:
        raise NotImplementedError(
            "training=True is not supported under FSDP1, which cannot quantize a weight for its "
            "all-gather. Use fully_shard, or leave the weights frozen and train LoRA adapters."
        )
    if torch_private.is_inside_fsdp2_unit(model):
        raise NotImplementedError(
            "Quantizing a module from inside an FSDP2 unit is not supported. Pass the module that "
            "fully_shard was called on, and choose the layers with filter_fn."
        )


def _describe(kind: str, training: bool, for_fsdp1: bool) -> str:
    return (
        kind + (", training=True" if training else "") + (", for_fsdp1=True" if for_fsdp1 else "")
    )


def _current_format(module: nn.Module, name: str) -> str | None:
    if unpacker := packed.unpacker_of(module, name):
        return _describe(unpacker.kind, training=False, for_fsdp1=True)
    local = torch_private.local_tensor(getattr(module, name))
    if isinstance(local, RowwiseTensor):
        return _describe(local.rows.kind, isinstance(local, MasterWeight), for_fsdp1=False)
    return None


def is_conv1d(module: nn.Module) -> bool:
    """Whether `module` is transformers' `Conv1D`: a linear layer whose weight is [in, out]."""
    return any(
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
        for cls in type(module).__mro__
    )


def _warn_of_conv1d(model: nn.Module) -> None:
    layers = [(name, module) for name, module in model.named_modules() if is_conv1d(module)]
    if names := [name for name, module in layers if not _current_format(module, "weight")]:
        warnings.warn(
            f"quantize_ leaves {len(names)} Conv1D layers in float, such as {names[0]!r}. Pass "
            "conv1d=True to quantize them too, or conv1d=False to silence this warning.",
            stacklevel=3,
        )


def _choose(
    model: nn.Module, wanted: str, filter_fn: Callable[[nn.Module, str], bool] | None, conv1d: bool
) -> dict[str, Holders]:
    """The holders of each weight that is still to be quantized, by the weight's name."""
    holders: dict[int, Holders] = defaultdict(list)
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(param)].append((module, name))
    adapters = trainable.peft_adapters(model)
    chosen = {}
    for fqn, module in model.named_modules():
        is_layer = isinstance(module, nn.Linear) or (conv1d and is_conv1d(module))
        if not is_layer or module in adapters or (filter_fn and not filter_fn(module, fqn)):
            continue
        name = f"{fqn}.weight".removeprefix(".")
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or nn.parameter.is_lazy(weight):
            raise ValueError(
                f"{name} is computed or not yet initialized. Remove its parametrization, run the "
                "model once, or leave the layer out with filter_fn."
            )
        current = _current_format(module, "weight")
        if current not in (None, wanted):
            raise ValueError(
                f"{name} is already quantized ({current}) and cannot become ({wanted}). "
                "Start from the float model, or leave the layer out with filter_fn."
            )
        if current is None and weight.numel() > 0 and id(weight) in holders:
            chosen[name] = holders.pop(id(weight))
    return chosen


def _refuse_unsupported_weights(
    chosen: dict[str, Holders], sharded: torch_private.ShardedParameters, for_fsdp1: bool
) -> None:
    weights: dict[str, Tensor] = {name: getattr(*holders[0]) for name, holders in chosen.items()}
    for name, weight in weights.items():
        plain = type(torch_private.local_tensor(weight)) in (Tensor, nn.Parameter)
        if not plain or weight.dtype not in codec.FLOAT_DTYPES or weight.ndim < 2:
            raise ValueError(
                f"{name} is not a plain float matrix: it is a {weight.ndim}-D "
                f"{type(weight).__name__} of {weight.dtype}. Leave it out with filter_fn."
            )
        if for_fsdp1 and isinstance(weight, DTensor):
            raise NotImplementedError(
                f"Packing for FSDP1 is not supported on {name}, which FSDP2 or tensor parallel has "
                "already sharded. Leave out for_fsdp1=True."
            )
        if any(sharded.shard_dim(*holder) for holder in chosen[name]):
            raise shards.wrong_shard_dim(name)
    if names := shards.not_finite(weights):
        raise ValueError(
            f"Cannot quantize {', '.join(names)}: it holds NaN or Inf. Load or initialize the "
            "weights first, or leave the layer out with filter_fn."
        )


def _converted(weight: Tensor, kind: str, training: bool) -> Tensor:
    """`weight` in the new format. Of a DTensor, only this rank's shard is read."""
    local = torch_private.local_tensor(weight).detach()
    rows = Rows(kind, weight.size(-1))
    new: RowwiseTensor
    if training:
        new = MasterWeight((local.contiguous(),), rows, weight.dtype)
    else:
        parts = codec.encode(local, kind, shards.whole_row_peaks(local, weight))
        new = QuantizedWeight(parts, rows, weight.dtype)
    return torch_private.with_local_tensor(weight, new)


def _wrap(holders: Holders, kind: str, training: bool) -> None:
    weight = getattr(*holders[0])
    param = nn.Parameter(_converted(weight, kind, training), training and weight.requires_grad)
    for module, name in holders:
        setattr(module, name, param)
        module.register_load_state_dict_pre_hook(keep_format_on_assign)


def _pack(holders: Holders, kind: str) -> None:
    weight = getattr(*holders[0]).detach()
    unpackers = [packed.Unpacker(n, kind, tuple(weight.shape), weight.dtype) for _, n in holders]
    param = nn.Parameter(unpackers[0].pack(weight), requires_grad=False)
    for (module, name), unpacker in zip(holders, unpackers, strict=True):
        setattr(module, name, param)
        unpacker.attach(module)


def keep_format_on_assign(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Quantize floats that `load_state_dict(assign=True)` would put in a quantized weight's place.

    Loading from rank 0 into a model on the meta device assigns, and hands the quantized weight to
    rank 0 but floats to the others. Left so, the ranks would gather different things.
    """
    if not torch_private.is_assigning(metadata):
        return
    for name, param in module.named_parameters(recurse=False):
        current, incoming = torch_private.local_tensor(param), state.get(prefix + name)
        if not isinstance(current, RowwiseTensor) or not isinstance(incoming, Tensor):
            continue
        local = torch_private.local_tensor(incoming).detach()
        if local.shape == current.shape:  # otherwise torch reports the mismatch
            alike = type(local) is type(current) and local.rows.kind == current.rows.kind
            if not alike:
                new = current.new_empty(local.shape, dtype=local.dtype, device=local.device)
                state[prefix + name] = torch_private.with_local_tensor(incoming, new.copy_(local))


# A model that was pickled whole names its hook so.
_keep_format_on_assign = keep_format_on_assign
