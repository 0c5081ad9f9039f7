"""One module for each check, which ends with its `CHECK`."""

from . import (
    adapter_resume,
    backward,
    checkpoint,
    export,
    forward,
    inference,
    memory,
    optimizer,
    reshard,
    resume,
    state_dict,
    training_loop,
)

CHECKS = {
    "forward": forward.CHECK,
    "inference": inference.CHECK,
    "backward": backward.CHECK,
    "optimizer": optimizer.CHECK,
    "training_loop": training_loop.CHECK,
    "memory": memory.CHECK,
    "state_dict": state_dict.CHECK,
    "checkpoint": checkpoint.CHECK,
    "reshard": reshard.CHECK,
    "resume": resume.CHECK,
    "adapter_resume": adapter_resume.CHECK,
    "export": export.CHECK,
}
