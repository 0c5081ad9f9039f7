"""One module for each check, which ends with its `CHECK`."""

from . import backward, checkpoint, forward, inference, memory, optimizer, reshard, state_dict

CHECKS = {
    "forward": forward.CHECK,
    "inference": inference.CHECK,
    "backward": backward.CHECK,
    "optimizer": optimizer.CHECK,
    "memory": memory.CHECK,
    "state_dict": state_dict.CHECK,
    "checkpoint": checkpoint.CHECK,
    "reshard": reshard.CHECK,
}
