"""What reading or writing a whole model has to know of FSDP's units, and of other wrappers."""

import gc

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .. import torch_private
from ..torch_private import MODULES, PARAMETERS


def outermost(model: nn.Module) -> nn.Module:
    """`model`, or FSDP1's wrapper around it. `Trainer` keeps that one to itself."""
    if isinstance(model, FullyShardedDataParallel) or not _is_inside_fsdp1(model):
        return model
    # A module does not know its wrapper, so it has to be searched for.
    for item in gc.get_objects():
        if issubclass(type(item), FullyShardedDataParallel) and item.module is model:
            return item  # type: ignore[no-any-return]
    raise NotImplementedError(
        "Gathering a module from inside an FSDP unit is not supported. Pass the model that "
        "FullyShardedDataParallel returned."
    )


def _is_inside_fsdp1(model: nn.Module) -> bool:
    if not torch_private.is_sharded(model) or isinstance(model, FSDPModule):
        return False
    return not any(isinstance(parameter, DTensor) for parameter in model.parameters())


def end_interrupted_pass_(model: nn.Module) -> None:
    """After an exception in a backward, FSDP2 has gathers of the old weights ready for use."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not any(map(torch_private.fsdp2_was_interrupted, units)):
        return
    for root in filter(torch_private.is_fsdp2_root, units):
        if hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
    if any(map(torch_private.fsdp2_was_interrupted, units)):
        raise NotImplementedError(
            "Loading in the middle of a forward or backward, or after one that raised, is not "
            "supported here: FSDP2 would go on with the old weights. Pass the root FSDP module, on "
            "a torch that has reset_iter_state, or shard the model again."
        )


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of FSDP1, activation checkpointing and torch.compile."""
    for name in torch_private.WRAPPED:
        if name in vars(module)[MODULES]:
            return unwrapped(vars(module)[MODULES][name])
    return module


def plain_name(name: str) -> str:
    """A key or a module's path, as it would be without those wrappers."""
    return ".".join(part for part in name.split(".") if part not in torch_private.WRAPPED)


def modules_by_prefix(model: nn.Module) -> dict[str, nn.Module]:
    """Each module under the prefix that its keys have in the unwrapped model's state dict."""
    named = model.named_modules(remove_duplicate=False)
    return {plain_name(f"{path}.").lstrip("."): module for path, module in named}


def trainable(model: nn.Module) -> dict[str, bool]:
    """Whether each parameter is trained, by its plain name. It needs no collective."""
    return {
        plain_name(name): parameter.requires_grad
        for outer, parameter in model.named_parameters()
        for name in torch_private.names_in(outer, parameter)
    }


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters, and the buffers that it saves."""
    unsaved = torch_private.unsaved_buffers(module)
    buffers = {n: b for n, b in module.named_buffers(recurse=False) if n not in unsaved}
    return {n: p for n, p in vars(module)[PARAMETERS].items() if p is not None} | buffers


def full_tensor(tensor: Tensor) -> Tensor:
    whole = tensor.detach()
    if isinstance(whole, DTensor) and not whole.is_meta:
        # An offloaded shard has to be on the mesh's device to be gathered.
        shard: DTensor = whole.to(whole.device_mesh.device_type)  # type: ignore[assignment]
        return shard.full_tensor()
    return whole
