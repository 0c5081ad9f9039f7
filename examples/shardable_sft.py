"""A whole fine-tune of SmolLM2 with TRL's SFTTrainer: 4-bit weights, DoRA and FSDP2.

    python examples/shardable_sft.py [--steps N] [--model NAME_OR_DIR] [--out DIR]

Two ranks load the model in pieces, train and stop. Three resume and train on, and then save the
adapter, the quantized model and a merged float model. A process that cannot import this package
loads all three. Runs on CPU ranks, and needs trl, peft and bitsandbytes. Fails if resuming or
saving changes the logits, or if the loss does not fall.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from qfsdp_matrix import shardable

TEXTS = (
    "A sharded model keeps one slice of every weight on each rank.",
    "A quantized weight keeps half a byte per value and one scale per block.",
)

LOAD_WITHOUT_US = """
import sys
sys.modules["qfsdp_matrix"] = None  # importing it now fails
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

torch.set_num_threads(1)
folder = sys.argv[1]
tokens, expected = torch.load(f"{folder}/logits.pt")
quantized = AutoModelForCausalLM.from_pretrained(f"{folder}/quantized", device_map="cpu")
# In eval mode, bitsandbytes would take another kernel on some processors.
adapted = PeftModel.from_pretrained(quantized, f"{folder}/adapter").train()
merged = AutoModelForCausalLM.from_pretrained(f"{folder}/merged")
with torch.no_grad():
    torch.testing.assert_close(adapted(tokens).logits, expected, atol=0, rtol=0)
    torch.testing.assert_close(merged(tokens).logits, expected, atol=2e-3, rtol=0)
"""


class OnCpuRanks(SFTTrainer):  # type: ignore[misc]
    """accelerate uses FSDP only where it finds a GPU. With GPUs, use SFTTrainer as it is."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        self.is_fsdp_enabled = True


class Probe(TrainerCallback):  # type: ignore[misc]
    """Runs one text through the sharded model, after any checkpoint is loaded and at the end."""

    def on_train_begin(self, *args: Any, model: Any, processing_class: Any, **kwargs: Any) -> None:
        self.tokens = processing_class(TEXTS[0], return_tensors="pt")["input_ids"]
        self.before = self._run(model)

    def on_train_end(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self.after = self._run(model)

    def _run(self, model: Any) -> tuple[torch.Tensor, float]:
        with torch.no_grad():
            logits = model(self.tokens, use_cache=False).logits
        return logits, float(torch.nn.functional.cross_entropy(logits[0, :-1], self.tokens[0, 1:]))


def run_rank(rank: int, world: int, folder: Path, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store{world}", rank=rank, world_size=world)
    resuming = (folder / "logits.pt").exists()

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = shardable.from_pretrained(
        AutoModelForCausalLM, options.model, quantization_config=config, dtype=torch.float32
    )
    settings = SFTConfig(
        folder / "checkpoints",
        max_steps=options.steps * (2 if resuming else 1),
        per_device_train_batch_size=1,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        save_steps=options.steps,
        seed=world,  # so the resumed run starts from other adapters
        fsdp="full_shard auto_wrap",
        fsdp_config={"version": 2},
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    probe = Probe()
    trainer = OnCpuRanks(
        model,
        settings,
        train_dataset=Dataset.from_dict({"text": TEXTS * 6 * options.steps}),
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], use_dora=True),
        callbacks=[probe],
    )
    trainer.train(resume_from_checkpoint=resuming)

    (first, loss_before), (last, loss_after) = probe.before, probe.after
    if resuming and not torch.equal(first, torch.load(folder / "logits.pt")[1]):
        sys.exit("The resumed model differs from the one that stopped.")
    if resuming:
        trainer.save_model(folder / "adapter")
        shardable.save_pretrained(trainer.model, folder / "quantized")
        shardable.save_pretrained(trainer.model, folder / "merged", merge=True)
    dist.barrier()
    if rank == 0:
        torch.save((probe.tokens, last), folder / "logits.pt")
        doing = "Resumed on" if resuming else "Started on"
        print(f"{doing} {world} ranks: loss {loss_before:.3f} -> {loss_after:.3f}")
    dist.destroy_process_group()
    if not loss_after < loss_before:
        sys.exit("Training did not lower the loss.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train DoRA on a sharded 4-bit SmolLM2 with TRL.")
    parser.add_argument("--steps", type=int, default=2, help="before the stop, and again after it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, help="a new folder, to keep what is saved")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists. Name a new folder.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu", OMP_NUM_THREADS="1")
    mp.set_forkserver_preload(["trl.trainer.sft_trainer"])  # imported once, not in every rank

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.out or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for world in 2, 3:
            mp.start_processes(run_rank, (world, folder, options), world, start_method="forkserver")
        subprocess.run([sys.executable, "-c", LOAD_WITHOUT_US, folder], check=True)
        print("The adapter, the quantized model and the merged one load alone, to the same logits")


if __name__ == "__main__":
    main()
