"""Loads saved models in a process that cannot import this package, and compares their outputs.

A test calls `expect` for each folder that it has saved. `check` then loads all of them at once,
since importing the libraries takes longer than all the rest.
"""

import subprocess
import sys
import traceback
from pathlib import Path

import torch

NOTE = "expected.pt"


def expect(folder, output, base=None, tolerance=1e-5):
    """`base` is the model's folder, if `folder` holds an adapter."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save((output.cpu(), base and str(base), tolerance), Path(folder, NOTE))


def check(root):
    """Gives the number of folders."""
    done = subprocess.run([sys.executable, __file__, root], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout or done.stderr[-3000:]
    return len(list(Path(root).rglob(NOTE)))


def wan_output(model, dtype=torch.float32):
    generator, device = torch.Generator().manual_seed(0), next(model.parameters()).device
    video, text = (torch.randn(s, generator=generator) for s in [(1, 4, 1, 4, 4), (1, 3, 32)])
    step = torch.tensor([3], device=device)
    return model(video.to(device, dtype), step, text.to(device, dtype)).sample


def allow_diffusers_on_a_cpu():
    """Its bitsandbytes quantizers refuse one, and then work."""
    from diffusers.quantizers import bitsandbytes

    for quantizer in bitsandbytes.BnB4BitDiffusersQuantizer, bitsandbytes.BnB8BitDiffusersQuantizer:
        quantizer.validate_environment = lambda *args, **kwargs: None
        quantizer.update_device_map = lambda self, device_map: device_map


def _output(folder, base, device):
    model_folder = Path(base or folder)
    if list(model_folder.glob("diffusion_pytorch_model*")):
        import diffusers

        allow_diffusers_on_a_cpu()
        model, info = diffusers.WanTransformer3DModel.from_pretrained(
            model_folder, torch_dtype=torch.float32, output_loading_info=True
        )
        assert not info["missing_keys"], info
        assert '"WanTransformer3DModel"' in (model_folder / "config.json").read_text()
        if base:
            model.load_lora_adapter(
                folder, prefix=None, weight_name="pytorch_lora_weights.safetensors"
            )
        return wan_output(_for_inference(model.to(device)))
    import peft
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, device_map=device, output_loading_info=True
    )
    assert not info["missing_keys"], info
    if base:
        model = peft.PeftModel.from_pretrained(model, folder)
    return _for_inference(model)(torch.arange(8, device=device)[None]).logits


def _for_inference(model):
    for module in model.modules():  # or bitsandbytes would take another kernel on some processors
        module.support_avx512bf16_for_cpu = False
    return model.eval()


def main(root):
    sys.modules["qfsdp_matrix"] = None
    torch.set_num_threads(1)
    failures = 0
    for note in sorted(Path(root).rglob(NOTE)):
        expected, base, tolerance = torch.load(note)
        try:
            with torch.no_grad():
                output = _output(note.parent, base, "cuda" if torch.cuda.is_available() else "cpu")
            torch.testing.assert_close(output.cpu(), expected, atol=tolerance, rtol=0)
        except Exception:
            print(note.parent, traceback.format_exc())
            failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
