"""Shard SmolLM2, quantize it afterwards, generate text, and take a LoRA step.

    python examples/smollm_lora.py [--kind int8|fp8] [--ranks N] [--model NAME_OR_DIR]

Runs on CPU ranks and needs transformers. Fails if the sharded model's text differs from the
unsharded quantized model's, or if the step does not lower the loss.
"""

import argparse
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from qfsdp_matrix.native import quantize_

PROMPT = "What is the capital of France?"
LESSONS = (
    "A sharded model keeps one slice of every weight on each rank.",
    "A quantized weight keeps one byte per value and one scale per row.",
)


class LoRA(nn.Module):
    """A frozen layer plus a trainable low-rank update, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.b = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x) + x @ self.a.T @ self.b.T
        return output


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def generate(model: Any, tokenizer: Any) -> str:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return str(tokenizer.decode(tokens[0, inputs["input_ids"].size(1) :], skip_special_tokens=True))


def mean_over_ranks(loss: Tensor) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def run_rank(rank: int, store: str, options: argparse.Namespace, expected: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=options.ranks)
    mesh = init_device_mesh("cpu", (options.ranks,))
    model, tokenizer = load(options.model), AutoTokenizer.from_pretrained(options.model)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)

    quantize_(model, options.kind)  # each rank quantizes only its own shards

    text = generate(model, tokenizer)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    tokens = tokenizer(LESSONS[rank % len(LESSONS)], return_tensors="pt")["input_ids"]
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        before, after = mean_over_ranks(loss), mean_over_ranks(model(tokens, labels=tokens).loss)
    dist.destroy_process_group()

    if rank == 0:
        print(f"sharded over {options.ranks} ranks: {text!r}")
        print(f"loss before and after one LoRA step: {before:.3f} -> {after:.3f}")
    if text != expected:
        sys.exit(f"Rank {rank} generated other text than the unsharded model: {text!r}")
    if not after < before:
        sys.exit("The LoRA step did not lower the loss.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantize a sharded SmolLM2 and train LoRA on it.")
    parser.add_argument("--kind", choices=["int8", "fp8"], default="int8")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)

    model = load(options.model)
    quantize_(model, options.kind)
    expected = generate(model, AutoTokenizer.from_pretrained(options.model))
    print(f"unsharded {options.kind}: {expected!r}", flush=True)
    del model

    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, (f"file://{folder}/store", options, expected), nprocs=options.ranks)


if __name__ == "__main__":
    main()
