"""The usual QLoRA script for transformers' Trainer under FSDP2. It knows nothing of our package.

    qfsdp-matrix audit -- torchrun --standalone --nproc-per-node 2 examples/qlora_trainer.py

Without a GPU it runs on CPU ranks. Needs transformers, peft, accelerate and bitsandbytes.
"""

import os
import tempfile

import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from peft import LoraConfig, get_peft_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_CPU = not torch.cuda.is_available()
if ON_A_CPU:
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if ON_A_CPU:  # where accelerate would choose DDP
            state = self.accelerator.state
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            self.is_fsdp_enabled = True


with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        warmup_steps=2,
        per_device_train_batch_size=1,
        save_strategy="no",
        fsdp="full_shard auto_wrap",
        fsdp_config={"version": 2},
        use_cpu=ON_A_CPU,
    )
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, quantization_config=config, dtype=torch.float32
    )
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    texts = [f"Shard {number} has its scales." for number in range(8)]
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(texts)["input_ids"]
    examples = [{"input_ids": each, "labels": each} for each in tokens]
    Trainer(model, arguments, train_dataset=examples).train()
