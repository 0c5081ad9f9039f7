"""Fine-tune SmolLM2 with LoRA on a bitsandbytes int8 base, under both generations of FSDP.

    python examples/shardable_lora.py [--fsdp 1 2] [--steps N] [--model NAME_OR_DIR] [--out DIR]

Two ranks train and stop. Three resume from their checkpoint, train on, and export. A process that
cannot import this package then loads the export with transformers. Runs on CPU ranks, and needs
transformers, peft and bitsandbytes. Fails if resuming or exporting changes one bit of the logits,
or if the loss does not fall.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from qfsdp_matrix import shardable

LESSONS = (
    "A sharded model keeps one slice of every weight on each rank.",
    "A quantized weight keeps one byte per value and one scale per row.",
)

LOAD_WITHOUT_US = """
import logging, sys
sys.modules["qfsdp_matrix"] = None  # importing it now fails
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
import torch
from transformers import AutoModelForCausalLM

torch.set_num_threads(1)
folder = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained(f"{folder}/export", device_map="cpu")
model.load_adapter(f"{folder}/export/adapter")
tokens, expected = torch.load(f"{folder}/logits.pt")
with torch.no_grad():
    sys.exit(0 if torch.equal(model.eval()(tokens).logits, expected) else "The export differs.")
"""


def load(name: str) -> Any:
    base = AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.float32,
        quantization_config=BitsAndBytesConfig(load_in_8bit=True),
        device_map="cpu",
    )
    return get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


def shard(model: Any, generation: int) -> nn.Module:
    blocks = model.get_base_model().model.layers
    if generation == 1:
        shardable.prepare_(model, for_fsdp1=True)
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=shardable.wrap_policy(model, blocks),
            use_orig_params=True,
            device_id=torch.device("cpu"),
        )
    shardable.prepare_(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)  # type: ignore[no-any-return]


def evaluate(model: nn.Module, tokens: Tensor) -> Any:
    with torch.no_grad():
        return model.eval()(tokens, labels=tokens, use_cache=False)


def export(sharded: nn.Module, model: Any, folder: Path) -> None:
    """Write the int8 base, and the adapter in a folder of its own."""
    shardable.save_pretrained(sharded, folder)
    state = shardable.full_state_dict(sharded)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "adapter", state_dict=state, save_embedding_layers=False)


def run_rank(
    rank: int, world: int, generation: int, folder: Path, options: argparse.Namespace
) -> None:
    torch.set_num_threads(1)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # a line for every int8 call
    warnings.filterwarnings("ignore", "Please use DTensor")  # torch, of FSDP1's own checkpoints
    resuming = (folder / "checkpoint").exists()
    torch.manual_seed(world)  # the resumed run starts from other adapters
    store = f"file://{folder}/store{world}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    lessons = [tokenizer(lesson, return_tensors="pt")["input_ids"] for lesson in LESSONS]
    model = load(options.model)
    sharded = shard(model, generation)
    optimizer = torch.optim.AdamW([p for p in sharded.parameters() if p.requires_grad], lr=1e-3)

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer), strict=True))

    if resuming:
        saved = state()
        dcp.load(saved, checkpoint_id=folder / "checkpoint")
        set_state_dict(
            sharded, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    before = evaluate(sharded, lessons[0])
    if resuming and not torch.equal(before.logits, torch.load(folder / "logits.pt")[1]):
        sys.exit("The resumed model differs from the one that stopped.")

    tokens = lessons[rank % len(lessons)]
    for _ in range(options.steps):
        sharded.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = evaluate(sharded, lessons[0])

    if resuming:
        export(sharded, model, folder / "export")
    else:
        dcp.save(state(), checkpoint_id=folder / "checkpoint")
    if rank == 0:
        torch.save((lessons[0], after.logits), folder / "logits.pt")
        doing = "resumed on" if resuming else "started on"
        print(f"FSDP{generation} {doing} {world} ranks: loss {before.loss:.3f} -> {after.loss:.3f}")
    dist.destroy_process_group()
    if not after.loss < before.loss:
        sys.exit("Training did not lower the loss.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train LoRA on a sharded bitsandbytes SmolLM2.")
    parser.add_argument("--fsdp", type=int, nargs="+", choices=[1, 2], default=[2, 1])
    parser.add_argument("--steps", type=int, default=2, help="before the stop, and again after it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, help="a new folder, to keep checkpoints and exports")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists. Name a new folder.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    mp.set_forkserver_preload(["peft", "transformers"])  # imported once, and not in every rank

    with tempfile.TemporaryDirectory() as scratch:
        for generation in dict.fromkeys(options.fsdp):
            folder = Path(options.out or scratch, f"fsdp{generation}").resolve()
            folder.mkdir(parents=True)
            for world in 2, 3:
                arguments = world, generation, folder, options
                mp.start_processes(run_rank, arguments, world, start_method="forkserver")
            subprocess.run([sys.executable, "-c", LOAD_WITHOUT_US, folder], check=True)
            print(f"FSDP{generation}: transformers alone loads the export, with the same logits")


if __name__ == "__main__":
    main()
