"""What diffusers does by itself: layerwise casting to float8, and GGUF files."""
# mypy: no-warn-return-any

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe


def cast_layerwise(model: Any) -> nn.Module:
    dtype = model.dtype
    model.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn, compute_dtype=dtype)
    return model


def through_gguf(model: Any) -> nn.Module:
    """Write the blocks' matrices as Q8_0, and load that file. Most people download one."""
    import diffusers
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        file, kind = str(Path(folder, "model.gguf")), gguf.GGMLQuantizationType.Q8_0
        writer = gguf.GGUFWriter(file, "wan")
        for key, value in model.state_dict().items():
            values = value.float().cpu().numpy()
            if "blocks." in key and value.ndim == 2:
                writer.add_tensor(key, gguf.quantize(values, kind), raw_dtype=kind)
            else:
                writer.add_tensor(key, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        model.save_config(folder)
        config = diffusers.GGUFQuantizationConfig(compute_dtype=model.dtype)
        loaded = type(model).from_single_file(
            file, config=folder, quantization_config=config, torch_dtype=model.dtype
        )
    return loaded.to(model.device)


class Diffusers(BuiltIn):
    name = "diffusers"
    packages = ("diffusers", "accelerate")
    modules = ("diffusers",)
    on_request = True
    recipes = (
        Recipe("layerwise_fp8", weight="packed", stack="diffusers"),
        Recipe("gguf_q8_0", weight="packed", stack="diffusers", packages=("gguf",)),
    )

    def calls(self, recipe: Recipe) -> Calls:
        return Calls(cast_layerwise if recipe.name == "layerwise_fp8" else through_gguf)
