"""Saves a sharded model for `from_pretrained`, and loads it with the libraries alone."""

from pathlib import Path
from typing import Any

import peft
from torch import nn

from ..kit.setups import Setup
from ..kit.subjects import Subject
from .dropout import without_dropout
from .reloading import placement

_ADAPTERS = "adapters"


def save_pretrained(setup: Setup, subject: Subject, folder: Path) -> None:
    if setup.recipe.trainable:
        subject.driver.save_pretrained(subject.model, folder)
        return
    save_base = setup.sharding.save_base or _save_base
    save_base(setup, subject, folder)
    subject.driver.save_pretrained(subject.model, folder / _ADAPTERS)


def _save_base(setup: Setup, subject: Subject, folder: Path) -> None:
    """The gathered state dict, under the names that peft's `get_base_model_state_dict` gives."""
    driver: Any = subject.driver
    gathered = driver.accelerator.get_state_dict(subject.model)
    state = {
        key.removeprefix("base_model.model.").replace(".base_layer", ""): value
        for key, value in gathered.items()
        if ".lora_" not in key
    }
    adapted: Any = subject.model
    adapted.get_base_model().save_pretrained(
        folder, is_main_process=setup.process.rank == 0, state_dict=state
    )


def from_pretrained(setup: Setup, architecture: Any, folder: Path) -> nn.Module:
    model = architecture.from_pretrained(folder, dtype=setup.float_dtype, **placement(setup))
    is_merged = setup.sharding.save_base is not None
    if not (setup.recipe.trainable or is_merged):
        adapters, upcast = folder / _ADAPTERS, setup.recipe.published
        model = peft.PeftModel.from_pretrained(model, adapters, autocast_adapter_dtype=upcast)
    return without_dropout(model)
