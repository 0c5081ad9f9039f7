"""The FSDP checkpoints that accelerate writes and loads, for `Trainer` too."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor

from .. import torch_private
from ..core.layer import layers_of
from ..export import state_dict, wrappers
from ..export.ranks import Ranks
from ..export.scatter import scatter_
from ..export.state_dict import State
from . import peft

_CHECKPOINT = "pytorch_model_fsdp"


def get_checkpoint_state(
    original: Callable[..., State],
    model: nn.Module,
    adapter_only: bool = False,
    sd_options: Any = None,
) -> State:
    if not (adapter_only and _has_adapters_of_weights(model)):
        return original(model, adapter_only, sd_options)
    state = (
        _fsdp1_adapters(model) if isinstance(model, FSDP1) else original(model, True, sd_options)
    )
    # peft leaves out what is trained beside its adapters, such as a norm that was unfrozen.
    if lacking := Ranks(model).share(_lacking(model, state)):
        whole = original(model, False, sd_options)
        state |= {key: each for key, each in whole.items() if wrappers.plain_name(key) in lacking}
    if sd_options is not None and sd_options.full_state_dict:
        shards = [key for key, value in state.items() if isinstance(value, DTensor)]
        state |= {key: wrappers.full_tensor(state[key]).cpu() for key in shards}
    return state


def _fsdp1_adapters(model: nn.Module) -> State:
    from peft import get_peft_model_state_dict

    whole, inner = model.state_dict(), peft.outer_model(model)
    with peft.fsdp1_hidden(inner):  # only rank 0 has a full state dict
        return get_peft_model_state_dict(inner, whole, inner.active_adapter) if whole else {}


def load_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    model, folder, index = given["model"], Path(given["input_dir"]), given["model_index"]
    is_a_file = given["fsdp_plugin"].state_dict_type == StateDictType.FULL_STATE_DICT
    if not (is_a_file or _is_distributed_checkpoint(given)) or not peft.is_in_our_care(model):
        return original(*args, **kwargs)
    if is_a_file:
        path = folder / (f"{_CHECKPOINT}_{index}.bin" if index else f"{_CHECKPOINT}.bin")
    else:
        path = _folder(folder, f"{_CHECKPOINT}_{index}")
    ranks = Ranks(model)
    given["accelerator"].wait_for_everyone()
    if given["adapter_only"] and peft.is_peft_model(model):
        if not _has_adapters_of_weights(model):
            return original(*args, **kwargs)
        adapters = ranks.on_rank_0(_adapters_in, path, model)
        return scatter_(wrappers.outermost(model), adapters or {}, ranks, strict=False)
    if not layers_of(model) or ranks.share(ranks.on_rank_0(_was_prepared, path)):
        return original(*args, **kwargs)
    try:
        return state_dict.load_(model, ranks.on_rank_0(_read, path), lambda given, wanted: None)
    except ValueError as error:
        raise ValueError(
            f"{path} was saved from a model that was not prepared for sharding, and cannot be "
            f"resumed by one that is. Resume it as it was run, or start afresh. {error}"
        ) from error


def load_optimizer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """From a folder it loads only the entries that the optimizer has, and a new one has none."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    plugin, model = given["fsdp_plugin"], given["model"]
    if not _is_distributed_checkpoint(given) or not peft.is_in_our_care(model):
        return original(*args, **kwargs)
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as distributed

    optimizer = getattr(given["optimizer"], "optimizer", given["optimizer"])
    path = _folder(Path(given["input_dir"]), f"optimizer_{given['optimizer_index']}")
    given["accelerator"].wait_for_everyone()
    if plugin.fsdp_version == 2:
        state = {"optimizer": distributed.get_optimizer_state_dict(model, optimizer)}
        checkpoint.load(state, checkpoint_id=path)
        return distributed.set_optimizer_state_dict(model, optimizer, state["optimizer"])
    torch_private.init_optimizer_state_(optimizer)
    configs = plugin.state_dict_config, plugin.optim_state_dict_config
    with FSDP1.state_dict_type(model, plugin.state_dict_type, *configs):
        state = {"optimizer": FSDP1.optim_state_dict(model, optimizer)}
        checkpoint.load(state, checkpoint_id=path)
        optimizer.load_state_dict(
            FSDP1.optim_state_dict_to_load(model, optimizer, state["optimizer"])
        )


def _is_distributed_checkpoint(arguments: dict[str, Any]) -> bool:
    is_sharded = arguments["fsdp_plugin"].state_dict_type == StateDictType.SHARDED_STATE_DICT
    return bool(is_sharded and arguments.get("use_dcp", True))


def _has_adapters_of_weights(model: nn.Module) -> bool:
    """A prompt is saved in another form than it is trained in."""
    if not peft.is_peft_model(model) or not peft.is_in_our_care(model):
        return False
    return not peft.outer_model(model).active_peft_config.is_prompt_learning


def _folder(given: Path, name: str) -> Path:
    return given if given.name == name else given / name


def _entries_in_folder(path: Path) -> dict[str, Any]:
    from torch.distributed.checkpoint import FileSystemReader

    return FileSystemReader(path).read_metadata().state_dict_metadata


def _was_prepared(path: Path) -> bool:
    return state_dict.is_prepared_format(_entries_in_folder(path) if path.is_dir() else _read(path))


def _read(path: Path) -> State:
    if not path.is_dir():
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    from torch.distributed import checkpoint

    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        if hasattr(entry, "size")
        else None
        for key, entry in _entries_in_folder(path).items()
    }
    checkpoint.load(state, checkpoint_id=path, no_dist=True)
    return {key.removeprefix("model."): value for key, value in state.items()}


def _adapters_in(path: Path, model: nn.Module) -> dict[str, Tensor]:
    """By the model's own names."""
    saved = _read(path)
    if state_dict.has_shards(saved):  # rank 0's, from accelerate before 1.14
        from safetensors.torch import load_file

        whole = path.with_name("adapter_model.safetensors")
        if not whole.exists():
            raise ValueError(f"{path} has only one rank's part of each adapter, and cannot resume.")
        saved = load_file(whole)
    if lacking := _lacking(model, saved):
        raise ValueError(
            f"{path} has no values for {len(lacking)} of the trained parameters, such as "
            f"{lacking[0]}, so they would start afresh. Configure the adapters as in that run."
        )
    by_name = {_saved_name(model, key): value for key, value in saved.items()}
    trained = [name for name, is_trained in wrappers.trainable(model).items() if is_trained]
    buffers = [wrappers.plain_name(name) for name, _ in model.named_buffers()]
    names = {name: _saved_name(model, name) for name in trained + buffers}
    return {name: by_name[theirs] for name, theirs in names.items() if theirs in by_name}


def _lacking(model: nn.Module, state: State) -> list[str]:
    saved = {_saved_name(model, key) for key in state}
    trained = (name for name, is_trained in wrappers.trainable(model).items() if is_trained)
    return [name for name in trained if _saved_name(model, name) not in saved]


def _saved_name(model: nn.Module, key: str) -> str:
    """The same for a parameter's own name and for the one that peft saves it under."""
    dropped = {peft.outer_model(model).active_adapter, "modules_to_save", "weight"}
    return ".".join(part for part in wrappers.plain_name(key).split(".") if part not in dropped)
