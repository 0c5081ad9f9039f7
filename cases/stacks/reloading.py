"""Takes a transformers model through a checkpoint on disk."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

from ..kit.setups import Setup

transformers.logging.disable_progress_bar()


def all_on(device: Any) -> dict[str, Any]:
    return {"": device}


def placement(setup: Setup) -> dict[str, Any]:
    if setup.process.device.type == "cuda":
        return {"device_map": all_on(setup.device)}
    # One tensor that stayed in the mapped file would keep all of it counted as held.
    return {"disable_mmap": True}


def write(setup: Setup, model: Any, folder: str, published: bool = False) -> None:
    # Every rank writes a copy for itself, which transformers would leave to rank 0.
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        if published:
            setup.adapter.publish(model, setup.recipe, Path(folder))
        else:
            model.save_pretrained(folder)


def from_pretrained(architecture: Any, name: str, **options: Any) -> Any:
    return architecture.from_pretrained(name, **options)


def quantize_on_loading(architecture: Any, name: str, config: Any, **options: Any) -> Any:
    return architecture.from_pretrained(name, quantization_config=config, **options)


def reload(setup: Setup, model: Any, published: bool = False, **options: Any) -> Any:
    """With `published`, the float model is written in the recipe's format."""
    with tempfile.TemporaryDirectory() as folder:
        write(setup, model, folder, published)
        options |= placement(setup)
        return type(model).from_pretrained(folder, dtype=setup.float_dtype, **options)
