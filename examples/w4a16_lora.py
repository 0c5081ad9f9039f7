"""LoRA on SmolLM2 from a W4A16 checkpoint, under `fix`, and then a merged float model.

    python examples/w4a16_lora.py [--steps N] [--model NAME_OR_DIR] [--out DIR]

It writes the checkpoint, as llm-compressor would have, and starts this file again as a job of two
CPU ranks under `qfsdp-matrix fix`. The job's only line of ours is the merge. Needs peft and
compressed-tensors. Fails if a rank holds more than its share of the file, if the loss does not
fall, or if the merged model gives other logits.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = (
    "A sharded model keeps one slice of every weight on each rank.",
    "A quantized weight keeps half a byte per value and one scale per group.",
)


def publish(name: str, folder: Path) -> None:
    from qfsdp_adapters import compressed_tensors

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    compressed_tensors.write(model, "W4A16", folder, group_size=64)  # SmolLM2 is 576 wide
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def job(rank: int, folder: Path, steps: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder / "w4a16")
    blocks = model.model.layers
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    for unit in (*blocks, model):
        fully_shard(unit)

    held = sum(p.to_local().nbytes for p in model.parameters() if not p.requires_grad)
    share = held / (folder / "w4a16" / "model.safetensors").stat().st_size
    tokenizer = AutoTokenizer.from_pretrained(folder / "w4a16")
    tokens = tokenizer(TEXTS[rank], return_tensors="pt")["input_ids"]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    losses = []
    for _ in range(steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 3))

    from qfsdp_matrix import shardable

    shardable.save_pretrained(model, folder / "merged", merge=True)
    with torch.no_grad():
        logits = model(tokens, use_cache=False).logits
    if rank == 0:
        torch.save((tokens, logits), folder / "logits.pt")
        print(f"A rank holds {share:.2f} of the file. Losses: {losses}")
    dist.destroy_process_group()
    if share > 0.525 or losses[-1] >= losses[0]:
        sys.exit("A rank holds more than its share, or training did not lower the loss.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train LoRA on a packed W4A16 SmolLM2.")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, help="a new folder, to keep what is saved")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        mp.start_processes(job, (options.out, options.steps), 2)
        return
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists. Name a new folder.")
    if options.steps < 2:
        parser.error("--steps must be at least 2, for the loss to fall")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.out or scratch).resolve()
        publish(options.model, folder / "w4a16")
        fix = [sys.executable, "-m", "qfsdp_matrix", "fix", "--"]
        script = [__file__, "--job", "--out", str(folder), "--steps", str(options.steps)]
        on_a_cpu = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*fix, sys.executable, *script], check=True, env=os.environ | on_a_cpu)

        tokens, expected = torch.load(folder / "logits.pt")
        merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
        with torch.no_grad():
            torch.testing.assert_close(merged(tokens).logits, expected, atol=2e-3, rtol=0)
        print("The merged model loads with transformers alone, to the same logits")


if __name__ == "__main__":
    main()
