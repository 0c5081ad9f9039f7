"""torchao's mxfp8 and mxfp4 weights have no backward, so no adapter before them can be trained.

This needs neither FSDP nor our package. On torchao 0.18.0 both formats raise an AssertionError.
"""

import torch
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

for elements in torch.float8_e4m3fn, torch.float4_e2m1fn_x2:
    model = torch.nn.Sequential(torch.nn.Linear(128, 256, dtype=torch.bfloat16))
    config = MXDynamicActivationMXWeightConfig(
        activation_dtype=elements,
        weight_dtype=elements,
        kernel_preference=KernelPreference.EMULATED,
    )
    quantize_(model.requires_grad_(False), config)
    output = model(torch.randn(4, 128, dtype=torch.bfloat16, requires_grad=True))
    try:
        output.backward(torch.ones_like(output))
        print(f"{elements}: the backward works")
    except AssertionError:
        print(f"{elements}: the backward raises")
