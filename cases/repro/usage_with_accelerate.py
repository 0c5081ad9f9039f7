"""The same as `usage`, for those who come through transformers, peft and accelerate."""

from typing import Any

import peft
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from ..kit.setups import Setup
from ..stacks import accelerated


def with_accelerate(setup: Setup, asked: Setup, configured: bool, name: str, calibrate: Any) -> Any:
    model: Any
    if configured and not setup.prequantized:
        config = setup.library.config()
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=setup.library.dtype, quantization_config=config
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=setup.library.dtype)
    if not configured:
        quantized = setup.library.quantize(model.base_model, calibrate)
        setattr(model, model.base_model_prefix, quantized)
    if not setup.library.trainable:
        adapters = peft.LoraConfig(target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    model.train()
    setup.after_loading(model)
    setup.after_quantizing(model)
    plugin = accelerated.fsdp_plugin(asked, setup, model)
    accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision=accelerated.precision(setup))
    if setup.fsdp == "fsdp1":
        model = accelerator.prepare(model)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = setup.library.optimizer("AdamW")(trainable, lr=1e-5)
    if setup.fsdp == "fsdp1":
        optimizer = accelerator.prepare(optimizer)
    else:
        model, optimizer = accelerator.prepare(model, optimizer)
    print("After each optimizer.step():")
    setup.library.after_step(model)
    return model, optimizer, accelerator
