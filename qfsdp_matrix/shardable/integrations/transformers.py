"""transformers' models and `Trainer`. Tested on releases from 5.5 to 5.27."""

import contextlib
import copy
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import StateDictType

from .. import offload, patches
from ..export.ranks import Ranks
from ..export.state_dict import State
from ..objects import replaced
from . import peft
from .library import Library, model_class

_TORCHAO_NAMES = "tensor_names"
_NO_READING_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"


class Transformers(Library):
    name, model_base, weights_stem = "transformers", "PreTrainedModel", "model"

    def check_release(self) -> None:
        import transformers

        needed = "get_expanded_tied_weights_keys", "is_remote_code"
        if not all(hasattr(transformers.PreTrainedModel, name) for name in needed):
            raise NotImplementedError(
                f"transformers {transformers.__version__} is not supported: shardable could not "
                "save this model after training it. Install transformers 5.5 or later."
            )

    def skeleton(self, model: Any, quantized: bool) -> Any:
        config = copy.deepcopy(model.config)
        if not quantized:
            for each in (config, config.get_text_config()):
                vars(each).pop("quantization_config", None)
        with torch.device("meta"):
            empty = model_class(model)(config)
            if quantized:
                quantizer = copy.deepcopy(model.hf_quantizer)
                quantizer.preprocess_model(model=empty, dtype=config.dtype, device_map=None)
        return empty

    def ties(self, model: Any) -> dict[str, str]:
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))

    def saves_only_adapters(self, model: Any) -> bool:
        """As it does after its own `add_adapter` or `load_adapter`."""
        return bool(vars(model).get("_hf_peft_config_loaded"))

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        before = os.environ.get(_NO_READING_AHEAD)
        os.environ[_NO_READING_AHEAD] = "1"
        try:
            yield
        finally:
            del os.environ[_NO_READING_AHEAD]
            os.environ.update({} if before is None else {_NO_READING_AHEAD: before})

    @contextlib.contextmanager
    def saving(self, model: Any, state: State) -> Iterator[None]:
        """It would try to reverse the steps by which it read a quantized checkpoint, and raise."""
        steps = getattr(model, "_weight_conversions", None)
        steps = steps and [step for step in steps if not _is_a_quantizers(step)]
        with super().saving(model, state), replaced(model, _weight_conversions=steps):
            yield

    def as_in_a_file(self, model: Any, state: State, metadata: dict[str, str]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        left_out = getattr(model, "_keys_to_ignore_on_save", None) or ()
        state = {key: value for key, value in state.items() if key not in left_out}
        with self.saving(model, state):
            if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
                stored, more = quantizer.get_state_dict_and_metadata(model)
                state = state if stored is None else stored
                add_metadata(metadata, more)
            return dict(revert_weight_conversion(model, state))

    def undo_renaming(self, model: Any, given: State, wanted: State) -> None:
        """transformers is asked where it would write each element, which is read from there."""
        for key, value in wanted.items():
            if key in given or type(value) is not Tensor:
                continue
            from transformers.core_model_loading import revert_weight_conversion

            positions = torch.arange(value.numel()).view(value.shape)
            with self.saving(model, {}):
                parts = revert_weight_conversion(model, {key: positions})
            if all(getattr(given.get(n), "shape", None) == part.shape for n, part in parts.items()):
                given[key] = torch.empty_like(value)
                for name, part in parts.items():
                    given[key].view(-1)[part] = given.pop(name).to("cpu", value.dtype)

    def write_config(self, model: Any, base: Any, folder: Path, untied: bool) -> None:
        config = copy.deepcopy(model.config)
        config.architectures = [model_class(base).__name__]
        if untied:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        if base.can_generate():
            base.generation_config.save_pretrained(folder)
        if base.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)

    def write_adapters(self, model: Any, folder: Path) -> None:
        from peft import get_peft_model_state_dict
        from safetensors.torch import save_file

        for name, config in model.peft_config.items():
            own = folder if name == "default" else folder / name
            config.save_pretrained(own)
            state = get_peft_model_state_dict(model, adapter_name=name)
            entries = {f"base_model.model.{key}": each.clone() for key, each in state.items()}
            save_file(entries, own / "adapter_model.safetensors", {"format": "pt"})


def add_metadata(metadata: dict[str, str], more: dict[str, str]) -> None:
    """Each file lists the tensors of those before it too, as only the last one's list is read."""
    if _TORCHAO_NAMES in more:
        earlier = json.loads(metadata.get(_TORCHAO_NAMES, "[]"))
        more[_TORCHAO_NAMES] = json.dumps(earlier + json.loads(more[_TORCHAO_NAMES]))
    metadata |= more


def _is_a_quantizers(conversion: Any) -> bool:
    return any(hasattr(step, "hf_quantizer") for step in getattr(conversion, "operations", ()))


def choose_quantizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under `enable` and in our `from_pretrained`, a published checkpoint stays packed."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    is_asked = patches.is_enabled() or offload.current() is not None
    wants_floats = getattr(given["quantization_config"], "dequantize", False)
    if not is_asked or wants_floats or is_spread(given["device_map"]) or not _can_pack():
        return original(*args, **kwargs)
    from ..packed.quantizers import PACKING, needs_packing

    with contextlib.ExitStack() as stack:
        for library_class in PACKING:  # each would say that it dequantizes the model
            stack.enter_context(
                replaced(logging.getLogger(library_class.__module__), disabled=True)
            )
        quantizer, *rest = original(*args, **kwargs)
    if needs_packing(quantizer):
        quantizer.__class__ = PACKING[type(quantizer)]
        quantizer.quantization_config.dequantize = False
    return quantizer, *rest


def _can_pack() -> bool:
    from transformers.quantizers import HfQuantizer

    return hasattr(HfQuantizer, "get_load_operations")


def is_spread(device_map: Any) -> bool:
    """Whether it names anything but one device."""
    if isinstance(device_map, dict):
        return len(set(map(str, device_map.values()))) > 1 or "disk" in device_map.values()
    return device_map in ("auto", "balanced", "balanced_low_0", "sequential", "disk", "meta")


def save_model(
    original: Callable[..., None],
    trainer: Any,
    output_dir: str | None = None,
    _internal_call: bool = False,
) -> None:
    """A checkpoint has the shards. What the user saves is whole, whatever the checkpoints are."""
    if _internal_call or not trainer.is_fsdp_enabled or not peft.is_in_our_care(trainer.model):
        return original(trainer, output_dir, _internal_call)
    if peft.has_adapters(trainer.model):
        folder = Path(output_dir or trainer.args.output_dir)
        Ranks(trainer.model).each(peft.check_no_merged_model_in, folder)
    plugin = trainer.accelerator.state.fsdp_plugin
    with replaced(plugin, state_dict_type=StateDictType.FULL_STATE_DICT):
        return original(trainer, output_dir, _internal_call)
