"""All that it takes for accelerate to use FSDP on a CPU, where it would quietly choose DDP.

None of this is used on CUDA.
"""

from typing import Any

from accelerate import Accelerator, DistributedType, PartialState

from ..kit import torch_private

# Without the first, each rank would take itself for the only process.
VARIABLES = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}


def use_fsdp(accelerator: Accelerator, plugin: Any) -> None:
    """The steps that accelerate takes by itself when it finds a GPU."""
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    if accelerator.mixed_precision != "no":
        plugin.set_mixed_precision(accelerator.mixed_precision)
    if plugin.fsdp_version == 1:
        # FSDP1 gathers all of AdamW's moments into one buffer, and counts on offloading to copy
        # each out. On a CPU that makes no copy, and the second moment would overwrite the first.
        plugin.optim_state_dict_config.offload_to_cpu = False


def keep_gathered_weights(model: Any) -> None:
    """FSDP1 offloads a gathered weight by copying it to the CPU, and freeing the original.

    On a CPU no copy is made, and the state dict would point at freed memory.
    """
    torch_private.never_offload_gathered(model)
