"""Has accelerate use FSDP on a CPU, where it would choose DDP, as it does on a GPU.

It imports nothing of this project, so that it also serves in a trainer's own environment.
"""

import contextlib
import functools
import os


@functools.cache
def install():
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu", OMP_NUM_THREADS="1")
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    initialize = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **options):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is None or state.distributed_type != DistributedType.MULTI_CPU:
            return
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)
        if fsdp_plugin.fsdp_version == 1:
            # FSDP1 counts on offloading to copy each of AdamW's moments out of one buffer.
            fsdp_plugin.optim_state_dict_config.offload_to_cpu = False

    AcceleratorState.__init__ = with_fsdp
    # FSDP1 offloads a gathered weight by copying it to the CPU and freeing the original. Here no
    # copy is made, so the state dict would point at freed memory.
    FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()
