"""Notices when a case has changed a long-lived rank, so that it is replaced."""

import os
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from qfsdp_matrix.adapter import Adapter
from qfsdp_matrix.runner import torch_private

_PATCHABLE = (
    torch,
    torch.Tensor,
    nn.functional,
    nn.Module,
    nn.Linear,
    dist,
    fsdp,
    fsdp.FSDPModule,
    fsdp.FullyShardedDataParallel,
    *torch_private.FSDP_CLASSES,
)


class Snapshot:
    """The process-wide state that could reach from one case into the next."""

    def __init__(self, adapter: type[Adapter]) -> None:
        self.adapter = adapter
        self._state = self._read()
        self._functions = [
            (vars(owner), name, value)
            for owner in _PATCHABLE
            for name, value in list(vars(owner).items())
            if callable(value)
        ]

    def changed(self) -> bool:
        if torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:  # a failed kernel poisons the context for good
                return True
        patched = any(names.get(name) is not value for names, name, value in self._functions)
        return patched or self._read() != self._state

    def _read(self) -> tuple[Any, ...]:
        owners = [*self.adapter.__mro__[:-2], sys.modules[self.adapter.__module__]]
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_float32_matmul_precision(),
            torch.get_num_threads(),
            torch_private.active_modes(),
            [
                len(hooks)
                for module in (nn.modules.module, sys.modules["torch.optim.optimizer"])
                for name, hooks in vars(module).items()
                if name.endswith("_hooks")
            ],
            sum(not thread.daemon for thread in threading.enumerate()),
            os.getcwd(),
            dict(os.environ),
            [
                (name, len(value) if isinstance(value, list | dict | set) else id(value))
                for owner in owners
                for name, value in vars(owner).items()
                if not name.startswith("__")
            ],
        )
