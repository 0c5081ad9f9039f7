"""diffusers' models. Tested on 0.44."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import offload
from ..export.state_dict import State
from ..objects import replaced
from .library import Library, model_class
from .transformers import add_metadata


class Diffusers(Library):
    name, model_base, weights_stem = "diffusers", "ModelMixin", "diffusion_pytorch_model"

    def skeleton(self, model: Any, quantized: bool) -> Any:
        left_out = "quantization_config", "_pre_quantization_dtype"
        config = {name: value for name, value in model.config.items() if name not in left_out}
        with torch.device("meta"):
            empty = model_class(model).from_config(config)
            if quantized:
                quantizer = copy.deepcopy(model.hf_quantizer)
                quantizer.preprocess_model(model=empty, device_map=None, keep_in_fp32_modules=[])
        return empty

    @contextlib.contextmanager
    def saving(self, model: Any, state: State) -> Iterator[None]:
        def save_config(folder: str) -> None:
            self.write_config(model, model, Path(folder), untied=False)

        with super().saving(model, state), replaced(model, save_config=save_config):
            yield

    def as_in_a_file(self, model: Any, state: State, metadata: dict[str, str]) -> dict[str, Tensor]:
        if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
            state, more = quantizer.get_state_dict_and_metadata(state, safe_serialization=True)
            add_metadata(metadata, more)
        return dict(state)

    def write_config(self, model: Any, base: Any, folder: Path, untied: bool) -> None:
        # The file names the model's class, which must not be the one that `fully_shard` makes.
        bare = object.__new__(model_class(model))
        vars(bare).update(vars(model))
        type(bare).save_config(bare, folder)

    def write_adapters(self, model: Any, folder: Path) -> None:
        with replaced(model, to=lambda **ignored: model):  # which a quantized model refuses
            for name in model.peft_config:
                model.save_lora_adapter(folder if name == "default" else folder / name, name)


def load_weights(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    offloader, quantizer = offload.current(), kwargs.get("hf_quantizer")
    if offloader is None or quantizer is None:
        return original(model, *args, **kwargs)
    create = quantizer.create_quantized_param

    def create_and_tell(model: Any, value: Tensor, name: str, *rest: Any, **options: Any) -> None:
        offloader.turn_to(model.get_submodule(name.rpartition(".")[0]))
        create(model, value, name, *rest, **options)

    with replaced(quantizer, create_quantized_param=create_and_tell):
        return original(model, *args, **kwargs)
