"""Makes FSDP2 on a CPU copy 16-bit floats as it does on CUDA.

FSDP2 copies a unit's shards into one buffer, and views them as bytes only if their dtypes differ.
For 16-bit floats CUDA's kernel goes through float32, and every NaN comes out as one pattern.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .torch_private import DefaultAllGather

CUDA_NAN = 0x7FFF
EMULATED = (
    "CUDA's copy of 16-bit NaNs was emulated, as reported in pytorch/pytorch#159333 and"
    " bitsandbytes-foundation/bitsandbytes#1945"
)


class AfterCudasCopy(DefaultAllGather):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **rest: Any) -> Any:
        """CUDA's copy into `input_tensor` gives every 16-bit NaN the same bits."""
        if input_tensor.is_cpu and input_tensor.dtype in (torch.bfloat16, torch.float16):
            input_tensor.view(torch.int16)[input_tensor.isnan()] = CUDA_NAN
        return super().__call__(output_tensor, input_tensor, *args, **rest)


def copy_as_cuda_does(model: nn.Module) -> None:
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.set_custom_all_gather(AfterCudasCopy())
