"""A real trainer's own command under `fix` and `audit`, against the same job in one process.

    python tests/fix/real_trainers.py trl|llamafactory [--envs DIR] [--only PATTERN]

The trainer is installed in an environment of its own, which does not have this package. It runs on
two CPU ranks, with no network once it is installed.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

TESTS = Path(__file__).resolve().parents[1]
PROGRAM = sys.executable, "-m", "qfsdp_matrix"
STEPS = 4
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "OMP_NUM_THREADS": "1",
}
SETTINGS = {
    "max_steps": STEPS,
    "save_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 1,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
}
LOAD_THE_ADAPTER = """
import importlib.util, sys, peft, transformers
assert importlib.util.find_spec("qfsdp_matrix") is None
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = peft.PeftModel.from_pretrained(base, sys.argv[2])
assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
"""


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *arguments], check=True)


class Trl:
    def install(self, python):
        pip(python, "-c", TESTS.parent / "constraints.txt", "torch", "trl", "peft", "bitsandbytes")

    def command(self, python, config):
        return python.with_name("trl"), "sft", "--config", config

    def rank_command(self, python, config):
        """What `trl sft` has accelerate launch, which would listen on every interface."""
        return python, "-m", "trl.scripts.sft", "--config", config

    def settings(self, model, data, bits):
        return {
            "model_name_or_path": str(model),
            "dataset_name": str(data / "train"),
            "use_peft": True,
            "lora_dropout": 0.0,
            "lora_target_modules": "all-linear",
            f"load_in_{bits}bit": True,
            "dtype": "float32",
        }


class LlamaFactory:
    def install(self, python):
        """Less torchvision and torchaudio, whose builds need CUDA. It only imports the latter."""
        pip(python, "--no-deps", "llamafactory==0.9.5")
        (metadata,) = python.parents[1].glob("lib/*/site-packages/llamafactory-*/METADATA")
        wanted = re.findall(r"^Requires-Dist: ([^;\n]*)$", metadata.read_text(), re.MULTILINE)
        kept = [each for each in wanted if not each.startswith(("torchvision", "torchaudio"))]
        pip(python, "torch==2.13.0", "bitsandbytes==0.50.2", *kept)
        (metadata.parents[1] / "torchaudio.py").touch()

    def command(self, python, config):
        return python.with_name("llamafactory-cli"), "train", config

    rank_command = command

    def settings(self, model, data, bits):
        return {
            "model_name_or_path": str(model),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "lora",
            "quantization_bit": bits,
            "dataset": "texts",
            "dataset_dir": str(data),
            "template": "empty",
        }


TRAINERS = {"trl": Trl(), "llamafactory": LlamaFactory()}


def write_data(folder):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(1, 63, (16, 2, 6), generator=generator).tolist()
    pairs = [[" ".join(f"w{word}" for word in half) for half in row] for row in rows]
    (folder / "train").mkdir(parents=True)
    (folder / "train/train.json").write_text(json.dumps([{"text": " ".join(p)} for p in pairs]))
    records = [{"instruction": first, "input": "", "output": second} for first, second in pairs]
    (folder / "texts.json").write_text(json.dumps(records))
    (folder / "dataset_info.json").write_text(json.dumps({"texts": {"file_name": "texts.json"}}))


@dataclass
class Job:
    trainer: object
    python: Path
    folder: Path
    bits: int

    def run(self, name, before=(), variables=None, **settings):
        """Gives the losses, and what it printed."""
        out, config = self.folder / name, self.folder / f"{name}.yaml"
        own = self.trainer.settings(self.folder / "model", self.folder / "data", self.bits)
        config.write_text(json.dumps(SETTINGS | own | settings | {"output_dir": str(out)}))
        command = self.trainer.rank_command if before else self.trainer.command
        variables = os.environ | QUIET | {"HF_HOME": str(self.folder / "home")} | (variables or {})
        done = subprocess.run(
            [*before, *command(self.python, config)],
            cwd=self.folder,
            env=variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == 0, done.stdout[-6000:]
        state = json.loads((out / f"checkpoint-{STEPS}/trainer_state.json").read_text())
        return [entry["loss"] for entry in state["log_history"] if "loss" in entry], done.stdout

    def adapter(self, name):
        state = load_file(self.folder / name / "adapter_model.safetensors")
        return torch.cat([state[key].flatten().float() for key in sorted(state)])

    def check(self, name, version, from_rank_0, expected):
        config = {"version": version, "sync_module_states": from_rank_0}
        settings = {
            "fsdp": "full_shard auto_wrap",
            "fsdp_config": config | {"cpu_ram_efficient_loading": from_rank_0},
        }
        variables = {"PYTHONPATH": str(TESTS / "startup")}
        if from_rank_0:
            variables |= {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
        fix = *PROGRAM, "fix", "--", sys.executable, TESTS / "launch.py", "2"
        audit = *PROGRAM, "audit", "--out", self.folder / "audit", "--"
        losses, printed = self.run(name, (*audit, *fix), variables, **settings)
        assert printed.count("qfsdp-matrix fix: prepared 14 ") == 1, printed[-6000:]
        torch.testing.assert_close(losses, expected, rtol=2e-3, atol=0)
        single = self.adapter(f"single-{self.bits}")
        gap = (self.adapter(name) - single).norm() / single.norm()
        assert gap < 0.05, f"the adapter is {gap:.3f} from that of one process"

        settings["resume_from_checkpoint"] = str(self.folder / name / "checkpoint-2")
        resumed, _ = self.run(f"{name}-resumed", fix, variables, **settings)
        assert resumed == losses, (resumed, losses)
        assert torch.equal(self.adapter(f"{name}-resumed"), self.adapter(name))
        loading = self.python, "-c", LOAD_THE_ADAPTER, "model", name
        subprocess.run(loading, cwd=self.folder, check=True, capture_output=True)
        worst = max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True))
        return f"losses within {worst:.0e}, adapter within {gap:.0e}, resumed exactly"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("--envs", metavar="DIR", type=Path, default=Path(".nox/trainers"))
    parser.add_argument("--only", metavar="PATTERN", default="*", help="such as 4bit-fsdp2*")
    options = parser.parse_args()
    trainer, home = TRAINERS[options.trainer], options.envs.resolve() / options.trainer
    python = home / "bin/python"
    if not (home / "installed").exists():
        venv.create(home, clear=True, with_pip=True)
        trainer.install(python)
        (home / "installed").touch()
    # On a CPU, FSDP1 cannot load from rank 0. LLaMA-Factory refuses that with 8 bits.
    cases = [(4, 2, False), (4, 1, False), (4, 2, True), (8, 2, False), (8, 1, False)]
    failures, references = 0, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run([python, TESTS / "small_llama.py", folder / "model"], check=True)
        write_data(folder / "data")
        for bits, version, from_rank_0 in cases:
            name = f"{bits}bit-fsdp{version}" + "-rank0" * from_rank_0
            if not fnmatch.fnmatch(name, options.only):
                continue
            job = Job(trainer, python, folder, bits)
            if bits not in references:
                references[bits], _ = job.run(f"single-{bits}", gradient_accumulation_steps=2)
            try:
                print(
                    f"{name}: {job.check(name, version, from_rank_0, references[bits])}", flush=True
                )
            except AssertionError as error:
                print(f"{name}: FAILED\n{error}", flush=True)
                failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
