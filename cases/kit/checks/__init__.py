"""One module for each check, which ends with its `CHECK`."""

from importlib import import_module

from ..check import Check

_OF_COMPUTING = ("forward", "inference", "backward", "optimizer", "training_loop", "memory")
_OF_SAVING = ("state_dict", "checkpoint", "reshard", "resume", "adapter_resume", "export")

CHECKS: dict[str, Check] = {
    name: import_module(f".{name}", __name__).CHECK for name in (*_OF_COMPUTING, *_OF_SAVING)
}
