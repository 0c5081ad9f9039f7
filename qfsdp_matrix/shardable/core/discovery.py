"""Finds a model's quantized layers and what each holds, and refuses what cannot be carried."""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from .. import backends, objects, torch_private
from ..torch_private import BUFFERS, PARAMETERS
from . import layout

# The name of the submodule that holds a prepared layer's bytes.
CHILD = "shardable"


class Slot(NamedTuple):
    """A place in a layer, or in one of its parts, that holds tensors."""

    part: str
    name: str
    # PARAMETERS or BUFFERS, or None for a plain attribute.
    table: str | None


@dataclass
class Found:
    """A quantized layer. Its `parts` are itself, under "", and such submodules as quantizers."""

    label: str
    parts: dict[str, nn.Module]
    # For a layer that is packed again: the slots that it was prepared with.
    only: list[Slot] | None = None

    def values(self) -> dict[Slot, Any]:
        """Everything that is to be carried: all but the bias and what is trained."""
        found = {}
        biases = backends.of(self.parts[""]).biases
        for path, part in sorted(self.parts.items()):
            if not path and _quantized_chains(part) and not _holds_codes(part):
                continue  # its own tensors are ordinary floats, which may yet get adapters
            for (name, table), value in sorted(_held(part).items(), key=lambda item: item[0][0]):
                trained = any(tensor.requires_grad for tensor in objects.tensors(value))
                slot = Slot(path, name, table)
                is_left = table == PARAMETERS and name in biases
                wanted = slot in self.only if self.only else not is_left
                if wanted and not trained:
                    found[slot] = value
        return found

    def settings(self) -> dict[str, Any]:
        """The layer's class and its simple attributes, such as a number of bits."""
        found: dict[str, Any] = {"": type(self.parts[""])}
        for path, part in self.parts.items():
            found[f"{path}."] = {n: v for n, v in vars(part).items() if _is_setting(n, v)}
        return found

    def parameters(self) -> list[nn.Parameter]:
        return [p for part in self.parts.values() for p in part.parameters(recurse=False)]

    def codes(self) -> Tensor:
        """The largest tensor, by which ties are told."""
        found = layout.data_tensors(list(self.values().values())).values()
        return max(found, key=lambda tensor: layout.plain(tensor).nbytes)


def layers(model: nn.Module, prepared: Iterable[nn.Module] = ()) -> list[Found]:
    """The quantized layers that are not among `prepared`. `check` tells if each can be."""
    parents = Counter(child for module in model.modules() for child in module.children())
    found, taken = [], set(prepared)
    for path, module in model.named_modules():
        if module not in taken and _is_layer(module):
            parts = dict(_parts(module, "", parents)) | _quantized_chains(module)
            found.append(Found(_label(path, module), parts))
            taken.update(parts.values())
    return found


def layer_at(module: nn.Module) -> Found | None:
    return layers(module)[0] if _is_layer(module) else None


def is_certain(layer: Found) -> bool:
    """A table of small integers beside a float tensor looks like codes too, but has no scales."""
    module = layer.parts[""]
    held = [entry for part in layer.parts.values() for entry in _held(part).items()]
    return (
        backends.is_known(module)
        or bool(_quantized_chains(module))
        or any(isinstance(value, Tensor) and _is_quantized(value) for _, value in held)
        or any(re.search("scale|absmax", name, re.IGNORECASE) for (name, _), _ in held)
    )


def _label(path: str, module: nn.Module) -> str:
    return f"{path or 'the model'} ({type(module).__name__})"


def _held(module: nn.Module) -> dict[tuple[str, str | None], Any]:
    found: dict[tuple[str, str | None], Any] = {
        (name, table): value
        for table in (PARAMETERS, BUFFERS)
        for name, value in vars(module)[table].items()
        if value is not None
    }
    for name, value in vars(module).items():
        foreign = name in torch_private.MODULE_INTERNALS or name in backends.INCIDENTAL
        if not foreign and objects.tensors(value):
            found[name, None] = value
    return found


def _is_setting(name: str, value: Any) -> bool:
    if name in torch_private.MODULE_INTERNALS:
        return False
    if name.startswith("_"):  # private flags and shapes tend to record that the layer has run
        return isinstance(value, int | float | str | np.ndarray) and not isinstance(value, bool)
    kinds = (int, float, str, torch.dtype, enum.Enum, np.ndarray, np.generic)
    return all(isinstance(leaf, kinds) for leaf in torch_private.leaves(value))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_complex or (tensor.dtype.is_floating_point and tensor.itemsize > 1)


def _may_be_codes(tensor: Tensor) -> bool:
    """Masks are bool and indices int64, as a rule, and counters have one element."""
    kind = tensor.dtype not in (torch.bool, torch.int64) and not _is_float(tensor)
    return kind and tensor.numel() > 1


def _is_quantized(tensor: Tensor) -> bool:
    """Whether the tensor's class alone shows it to be more than plain numbers."""
    tensor = _local(tensor)
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    return torch_private.is_wrapper(tensor) or len(objects.tensors(tensor)) > 1


def is_codes(tensor: Tensor) -> bool:
    """For a parameter: whether it is a quantized weight."""
    return _is_quantized(tensor) or _may_be_codes(tensor)


def _quantized_chains(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules through which a parametrization dequantizes the module's tensors, by path.

    Only the first step of each chain is the library's. peft adds its own for the time of a call.
    """
    found: dict[str, nn.Module] = {}
    if parametrize.is_parametrized(module):
        chains: Any = module.parametrizations
        for name, chain in chains.items():
            if any(map(is_codes, chain.parameters(recurse=False))):
                path = f"parametrizations.{name}"
                found |= {"parametrizations": chains, path: chain, f"{path}.0": chain[0]}
    return found


def _is_layer(module: nn.Module) -> bool:
    return bool(_quantized_chains(module)) or _holds_codes(module)


def _holds_codes(module: nn.Module) -> bool:
    if backends.of(module).is_quantized(module):
        return True
    own = {
        (name, table): value
        for table in (PARAMETERS, BUFFERS, None)
        for name, value in (vars(module)[table] if table else vars(module)).items()
        if isinstance(value, Tensor)
    }
    if any(_is_quantized(tensor) for tensor in own.values()):
        return True
    parameters = [tensor for (_, table), tensor in own.items() if table == PARAMETERS]
    if any(map(_may_be_codes, parameters)):
        return True
    if parameters and _hides_its_scales(module):
        return True
    wide = any(tensor.dtype == torch.int64 and tensor.ndim > 1 for tensor in parameters)
    if not wide and not any(map(_may_be_codes, own.values())):
        return False
    beside = objects.tensors(
        [value for (name, _), value in _held(module).items() if name != "bias"]
    )
    beside += [
        buffer for child in module.children() if _is_part(child) for buffer in child.buffers()
    ]
    # MX formats have float8 codes, and scales that are bytes too.
    has_float8 = any(t.is_floating_point() and _may_be_codes(t) for t in own.values())
    return any(map(_is_float, beside)) or (has_float8 and len(beside) > 1)


def _hides_its_scales(module: nn.Module) -> bool:
    """Codes may be viewed as floats. Then a layer gives itself away by how it keeps the rest."""
    kind = type(module)
    saves_itself = any(
        getattr(kind, name) is not getattr(nn.Module, name)
        for name in ("state_dict", torch_private.SAVE)
    )
    if not saves_itself or any(p.requires_grad for p in module.parameters(recurse=False)):
        return False
    return any(not (table or isinstance(v, Tensor)) for (_, table), v in _held(module).items())


def _is_part(module: nn.Module) -> bool:
    bare = next(module.parameters(), None) is None
    return bare and not any(_is_layer(m) or torch_private.is_sharded(m) for m in module.modules())


def _parts(
    module: nn.Module, path: str, parents: Counter[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in module.named_children():
        # One that has another parent may be called when this layer is not running.
        if parents[child] == 1 and _is_part(child):
            yield from _parts(child, objects.dotted((path, name)), parents)


def check(layer: Found, frozen: Any = ()) -> None:
    """Raise if the layer cannot be carried, or if anything inside `frozen` is to be trained."""

    def refuse(reason: str) -> NoReturn:
        raise NotImplementedError(
            f"Preparing {layer.label} for sharding is not supported: {reason}."
        )

    module = layer.parts[""]
    held = [entry for part in layer.parts.values() for entry in _held(part).items()]
    inside = objects.tensors([value for _, value in held])
    if torch_private.is_sharded(module):
        refuse("FSDP has sharded it already. Call prepare_ first, and shard afterwards")
    if any(isinstance(tensor, DTensor) for tensor in inside):
        refuse("it is split by tensor parallel. Leave it whole, and shard it with FSDP alone")
    if reason := backends.of(module).why_not_ready(module):
        refuse(reason)
    for (name, _), value in held:
        quantized = isinstance(value, Tensor) and is_codes(value)
        if quantized and any(tensor.requires_grad for tensor in objects.tensors(value)):
            refuse(
                f"its quantized {name} is trainable. Freeze it with requires_grad_(False), and "
                "train adapters beside it"
            )
    if any(tensor.requires_grad for tensor in objects.tensors(frozen)):
        refuse(
            "one of its tensors was made trainable after prepare_. Set requires_grad before that, "
            "or freeze it again"
        )
    container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    if container or getattr(module.forward, "__func__", None) is nn.Module.forward:
        refuse("it is a container. Move its tensors into the layer whose forward uses them")
    if hasattr(module, CHILD):
        refuse(f"it has an attribute named {CHILD!r}, which prepare_ needs. Rename that")
    _check_tensors(layer, refuse)


def _check_tensors(layer: Found, refuse: Callable[[str], NoReturn]) -> None:
    values = list(layer.values().values())
    for tensor in objects.tensors(values):
        opaque = torch_private.is_wrapper(tensor) and not layout.data_tensors(tensor)
        if opaque or tensor.is_quantized or tensor.layout != torch.strided:
            refuse(
                f"the bytes of its {type(tensor).__name__} of {tensor.dtype} are not in plain "
                "strided tensors. Quantize it to another format"
            )
    if not layer.codes().is_meta and any(tensor.is_meta for tensor in objects.tensors(values)):
        refuse("some of its tensors are on the meta device. Load them first")
    try:
        objects.Copy(values, lambda tensor: torch.empty(0))
    except TypeError as error:
        refuse(f"an object that holds its tensors cannot be copied ({error}). Use a plain class")


def is_fused_experts(module: nn.Module, tensor: Tensor) -> bool:
    """Whether `tensor`, a parameter of `module`, holds the float weights of all of its experts."""
    of_experts = "expert" in type(module).__name__.lower() or hasattr(module, "num_experts")
    return of_experts and tensor.ndim == 3 and _is_float(tensor) and not _is_quantized(tensor)
