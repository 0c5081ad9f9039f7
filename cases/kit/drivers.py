"""The calls with which a training script drives a model. These are torch's own."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1

if TYPE_CHECKING:
    from .setups import Setup


@contextmanager
def _no_sync(model: nn.Module) -> Iterator[None]:
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync() if isinstance(model, FSDP1) else nullcontext():
            yield


def _run_state(model: nn.Module, optimizer: Any, only: Collection[str] | None) -> dict[str, Any]:
    weights, moments = states.get_state_dict(model, optimizer)
    kept = {key: value for key, value in weights.items() if only is None or key in only}
    return {"model": kept, "optimizer": moments}


class Driver:
    gathers_on_rank0_only = False

    def optimizer(self, make: Callable[..., Any], parameters: list[Any], **options: float) -> Any:
        return make(parameters, **options)

    def micro_batch(self, model: nn.Module, number: int, count: int, sync: bool) -> Any:
        """A context for one forward and backward. Without `sync`, only the last one reduces."""
        return nullcontext() if sync or number == count - 1 else _no_sync(model)

    def backward(self, model: nn.Module, forward: Callable[[], tuple[Tensor, Tensor]]) -> None:
        """`forward` runs the model, and returns its output with that output's gradient."""
        output, gradient = forward()
        output.backward(gradient)

    def clip(self, model: nn.Module, parameters: list[Any], limit: float) -> Any:
        if isinstance(model, FSDP1):
            return model.clip_grad_norm_(limit)
        return torch.nn.utils.clip_grad_norm_(parameters, limit)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        writer = dcp.FileSystemWriter(folder, sync_files=False)
        dcp.save(states.get_model_state_dict(model), storage_writer=writer)

    def load_model(self, model: nn.Module, folder: Path) -> None:
        state = states.get_model_state_dict(model)
        dcp.load(state, checkpoint_id=folder)
        states.set_model_state_dict(model, state)

    def full_state_dict(self, setup: "Setup", model: nn.Module) -> dict[str, Any]:
        options = states.StateDictOptions(full_state_dict=True)
        return states.get_model_state_dict(model, options=options)

    def export(self, setup: "Setup", model: nn.Module, folder: Path) -> None:
        """Write the model as its stack documents."""
        raise NotImplementedError("plain torch has no such call")

    def load_export(self, setup: "Setup", architecture: Any, folder: Path) -> nn.Module:
        raise NotImplementedError("plain torch has no such call")

    def save_run(
        self, model: nn.Module, optimizer: Any, folder: Path, only: Collection[str] | None
    ) -> None:
        """`only` names the adapters, if the rest of the model is to be left out."""
        writer = dcp.FileSystemWriter(folder, sync_files=False)
        dcp.save(_run_state(model, optimizer, only), storage_writer=writer)

    def load_run(
        self, model: nn.Module, optimizer: Any, folder: Path, only: Collection[str] | None
    ) -> None:
        state = _run_state(model, optimizer, only)
        # By default, a rank with an empty FSDP1 shard drops its key, takes the checkpoint for one
        # of torch 2.3, and then misses `param_groups`. That would hide every library's result.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        dcp.load(state, checkpoint_id=folder, planner=planner)
        states.set_state_dict(
            model,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=states.StateDictOptions(strict=only is None),
        )


def tune(optimizer: Any, **options: float) -> None:
    """As a scheduler does: some optimizers insist on keeping their rate in a tensor."""
    group = optimizer.param_groups[0]
    for name, value in options.items():
        group[name] = group[name].fill_(value) if isinstance(group.get(name), Tensor) else value
