"""GPTQ and AWQ checkpoints, which transformers loads into GPT-QModel's layers.

The weights are rounded to the nearest code. The two methods would choose other codes, in the same
layout, and need calibration data to do so.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe

_GROUP, _ZERO = 128, 8
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _round(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from 0 to 15, and each group's scale. Both have the inputs along the rows."""
    groups = weight.float().T.unflatten(0, (-1, _GROUP))
    scales = (groups.abs().amax(1) / 7).half()
    return ((groups / scales[:, None]).round() + _ZERO).flatten(0, 1).int(), scales


def _in_words(codes: Tensor, order: Any = range(8)) -> Tensor:
    """Eight neighbours of a row in each int32."""
    nibbles = codes.unflatten(1, (-1, 8))[..., list(order)]
    shifted: Tensor = nibbles << torch.arange(0, 32, 4, device=codes.device)
    return shifted.sum(-1).int()


def _gptq(weight: Tensor) -> dict[str, Tensor]:
    codes, scales = _round(weight)
    zeros = torch.full_like(scales, _ZERO - 1, dtype=torch.int32)  # the format stores one less
    return {
        "qweight": _in_words(codes.T).T,
        "qzeros": _in_words(zeros),
        "scales": scales,
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // _GROUP,
    }


def _awq(weight: Tensor) -> dict[str, Tensor]:
    codes, scales = _round(weight)
    zeros = torch.full_like(scales, _ZERO, dtype=torch.int32)
    return {"qweight": _in_words(codes, _AWQ_ORDER), "qzeros": _in_words(zeros), "scales": scales}


class _Published(BuiltIn):
    packages: tuple[str, ...] = ("gptqmodel", "optimum", "transformers", "accelerate")
    # No `modules`: importing it starts threads, and a rank that was forked after that would hang.
    on_request = True
    recipes = (
        Recipe("int4", dtype="float16", weight="packed", published=True, stack="transformers"),
    )
    settings: Mapping[str, Any]
    encode: Callable[[Tensor], dict[str, Tensor]]

    def calls(self, recipe: Recipe) -> Calls:
        return Calls()

    def publish(self, model: Any, recipe: Recipe, folder: Path) -> None:
        from safetensors.torch import save_file

        state = model.state_dict()
        for path, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings():
                encoded = self.encode(state.pop(f"{path}.weight"))
                state |= {f"{path}.{name}": tensor for name, tensor in encoded.items()}
        usual = {"quant_method": self.name, "bits": 4, "group_size": _GROUP}
        model.config.quantization_config = usual | dict(self.settings)
        model.config.save_pretrained(folder)
        stored = {key: value.contiguous().cpu().clone() for key, value in state.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        return "int4" if (saved.get("quant_method"), saved.get("bits")) == (self.name, 4) else None


class Gptq(_Published):
    name, settings = "gptq", {"sym": True, "desc_act": False}
    encode = staticmethod(_gptq)


class Awq(_Published):
    name, settings = "awq", {"zero_point": True, "version": "gemm"}
    encode = staticmethod(_awq)
