"""Saves a sharded model for `from_pretrained`, and loads it with the libraries alone."""

from pathlib import Path
from typing import Any

import peft
import torch.distributed as dist
from torch import nn
from transformers import AutoConfig
from transformers.quantizers import AutoQuantizationConfig

from qfsdp_matrix import shardable

from ..kit.drivers import Driver
from ..kit.setups import Setup
from .dropout import without_dropout
from .reloading import placement

_ADAPTERS = "adapters"


def _is_saved_merged(setup: Setup) -> bool:
    """transformers has no format for 4-bit experts."""
    return setup.sharding.under_fix and setup.recipe.fused_experts


class PretrainedDriver(Driver):
    """For a transformers model, with or without peft's adapters."""

    def gathered(self, model: nn.Module) -> dict[str, Any]:
        return model.state_dict()

    def save_pretrained(self, model: Any, folder: Path) -> None:
        """Of a peft model it saves the adapters."""
        model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)

    def export(self, setup: Setup, model: nn.Module, folder: Path) -> None:
        if setup.recipe.trainable:
            self.save_pretrained(model, folder)
            return
        if _is_saved_merged(setup):
            shardable.save_pretrained(model, folder, merge=True)
        else:
            self._save_base(model, folder)
        self.save_pretrained(model, folder / _ADAPTERS)

    def _save_base(self, model: Any, folder: Path) -> None:
        """The gathered state dict, under the names of peft's `get_base_model_state_dict`."""
        state = {
            key.removeprefix("base_model.model.").replace(".base_layer", ""): value
            for key, value in self.gathered(model).items()
            # peft has a GPTQ or AWQ layer under a second name too.
            if ".lora_" not in key and ".quant_linear_module." not in key
        }
        is_main = dist.get_rank() == 0
        model.get_base_model().save_pretrained(folder, is_main_process=is_main, state_dict=state)

    def load_export(self, setup: Setup, architecture: Any, folder: Path) -> nn.Module:
        options = placement(setup)
        if setup.sharding.under_fix and setup.recipe.stack:
            # The library's own decoding, which leaves activations float as a packed layer does.
            saved = AutoConfig.from_pretrained(folder).quantization_config | {"dequantize": True}
            options["quantization_config"] = AutoQuantizationConfig.from_dict(saved)
            # As packed experts run. Grouped ones sum in another order, which shows in 16 bits.
            options["experts_implementation"] = "eager"
        model = architecture.from_pretrained(folder, dtype=setup.float_dtype, **options)
        if not (setup.recipe.trainable or _is_saved_merged(setup)):
            # Trainable again, since a library may take another kernel if nothing trains.
            model = peft.PeftModel.from_pretrained(
                model,
                folder / _ADAPTERS,
                is_trainable=True,
                autocast_adapter_dtype=setup.recipe.published,
            )
        return without_dropout(model)
