"""The libraries' calls that the audit sees, for a job's whole life. It needs no torch."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ..startup.wrapping import wrap

_ACCELERATE = "accelerate.utils.fsdp_utils"
CALLS = {
    "shard": [
        ("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard"),
        ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.__init__"),
        ("accelerate.accelerator", "Accelerator.prepare"),
        # It loads the optimizer's own state back into it, which is no resume.
        ("accelerate.accelerator", "Accelerator.prepare_optimizer"),
    ],
    "load_quantized": [
        ("transformers.quantizers.base", "HfQuantizer.preprocess_model"),
        ("diffusers.quantizers.base", "DiffusersQuantizer.preprocess_model"),
    ],
    "state_dict": [("torch.nn.modules.module", "Module.state_dict")],
    "take_adapters": [("peft.utils.save_and_load", "get_peft_model_state_dict")],
    "save_model": [
        ("transformers.trainer", "Trainer.save_model"),
        ("accelerate.accelerator", "Accelerator.save_model"),
    ],
    "write_file": [("torch.serialization", "save"), ("safetensors.torch", "save_file")],
    "write_distributed": [
        ("torch.distributed.checkpoint.state_dict_saver", "save"),
        ("torch.distributed.checkpoint.state_dict_saver", "async_save"),
    ],
    "read_distributed": [("torch.distributed.checkpoint.state_dict_loader", "load")],
    "load_model": [("torch.nn.modules.module", "Module.load_state_dict")],
    "load_optimizer": [
        ("torch.optim.optimizer", "Optimizer.load_state_dict"),
        (_ACCELERATE, "load_fsdp_optimizer"),  # bitsandbytes' optimizers load by themselves
    ],
}


@dataclass
class Call:
    kind: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    def given(self, kind: Any) -> list[Any]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, kind)]


# Gives what to run around a call. It must not raise.
Listener = Callable[[Call], AbstractContextManager[None]]
listeners: list[Listener] = []


@functools.cache
def install() -> None:
    for kind, targets in CALLS.items():
        for module, target in targets:
            # Outermost, so that it sees a model before `fix` does.
            wrap(module, target, functools.partial(_tell, kind), outermost=True)


def _tell(kind: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = Call(kind, args, kwargs)
    is_a_part = kind == "state_dict" and "destination" in kwargs
    with listeners[-1](call) if listeners and not is_a_part else nullcontext():
        call.result = original(*args, **kwargs)
    return call.result
