"""`from_pretrained`: each quantized weight moves to a file as soon as transformers has made it."""

import contextlib
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from . import disk, find, hugging_face, layout, objects, ranks, torch_private
from .prepare import prepare_in_

_SMALLEST_PARKED = 4096
_SLICE_ELEMENTS = 1 << 19  # a multiple of every block size


def from_pretrained(
    cls: Any, name: Any, *, for_fsdp1: bool = False, quantize_experts: bool = False, **kwargs: Any
) -> Any:
    """`cls.from_pretrained(name, **kwargs)` and then `prepare_`, for a model that fits on no rank.

    The model is returned on the CPU. Until it is sharded, its quantized bytes lie in unlinked
    files under `offload_folder`, or else TMPDIR, or else /var/tmp. No process group is needed.

    Args:
        for_fsdp1: As for `prepare_`.
        quantize_experts: With a bitsandbytes 4-bit config, quantize fused experts too, as
            `replace_parameter_4bit` does.
    """
    return ranks.Ranks().each(_load, cls, name, for_fsdp1, quantize_experts, kwargs)


def _load(cls: Any, name: Any, for_fsdp1: bool, experts: bool, kwargs: dict[str, Any]) -> Any:
    _check_one_device(kwargs)
    folder = disk.choose_folder(kwargs.get("offload_folder"))
    parking = _Parking(folder, _four_bit_options(name, kwargs) if experts else None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hugging_face.loading_one_weight_at_a_time())
        stack.enter_context(register_module_parameter_registration_hook(parking.on_parameter))
        if (device := ranks.own_accelerator()) is not None:  # or every rank would use the first
            stack.enter_context(torch.accelerator.device_index(device.index))
        try:
            loaded = cls.from_pretrained(name, **kwargs)
        finally:
            if parking.error:  # transformers may have caught it, and raised a vaguer one
                raise parking.error
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    parking.finish_experts()
    if getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False):
        for weight in filter(find.is_codes, model.parameters()):
            weight.requires_grad_(False)  # transformers leaves a torchao checkpoint's trainable
    prepare_in_(folder, model, for_fsdp1, None)
    nn.Module.cpu(model)  # the float parts. FSDP moves each unit to its device as it shards it
    return loaded


def _check_one_device(kwargs: dict[str, Any]) -> None:
    places = kwargs.get("device_map")
    if isinstance(places, dict):
        spread = len(set(map(str, places.values()))) > 1 or "disk" in places.values()
    else:
        spread = places in ("auto", "balanced", "balanced_low_0", "sequential", "disk", "meta")
    if spread or kwargs.get("distributed_config") is not None or kwargs.get("tp_plan") is not None:
        raise ValueError(
            "shardable.from_pretrained leaves it to FSDP to place the model. Leave out "
            "distributed_config, tp_plan and any device_map that does not name one device."
        )


def _four_bit_options(name: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `replace_parameter_4bit` that match the model's other layers."""
    from transformers import BitsAndBytesConfig, PreTrainedConfig

    hub = {k: kwargs[k] for k in ("revision", "subfolder", "token", "cache_dir") if k in kwargs}
    # As in transformers, a checkpoint's own config comes first.
    saved = PreTrainedConfig.get_config_dict(name, **hub)[0].get("quantization_config")
    config: Any = saved or kwargs.get("quantization_config")
    if isinstance(config, dict) and config.get("load_in_4bit"):
        config = BitsAndBytesConfig.from_dict(config)
    if not getattr(config, "load_in_4bit", False):
        raise ValueError("quantize_experts needs a BitsAndBytesConfig with load_in_4bit=True.")
    return {
        "quant_type": config.bnb_4bit_quant_type,
        "compress_statistics": config.bnb_4bit_use_double_quant,
    }


def _quantize_in_slices(weight: Tensor, quant_type: str, compress_statistics: bool) -> Any:
    """What `quantize_4bit` gives. On a CPU, that takes twenty times the memory of its input."""
    from bitsandbytes import functional

    slices = weight.reshape(-1).split(_SLICE_ELEMENTS if weight.is_cpu else weight.numel())
    parts = [functional.quantize_4bit(each, quant_type=quant_type) for each in slices]
    state = parts[0][1]
    state.shape, state.absmax = weight.shape, torch.cat([each.absmax for _, each in parts])
    if compress_statistics:
        state.nested, state.offset = True, state.absmax.mean()
        centred = state.absmax - state.offset
        state.absmax, state.state2 = functional.quantize_blockwise(centred, blocksize=256)
    return torch.cat([codes for codes, _ in parts]), state


class _Parking:
    """Sees every parameter that is registered, which is the one step that all libraries share."""

    def __init__(self, folder: Path, expert_options: dict[str, Any] | None) -> None:
        self._folder, self._expert_options = folder, expert_options
        self._thread = threading.current_thread()
        self._experts: dict[tuple[nn.Module, str], tuple[Tensor, Any]] = {}
        self.error: OSError | None = None

    def on_parameter(self, module: nn.Module, name: str, value: Tensor) -> Any:
        """Returns a parameter to register in place of `value`, or None."""
        if value.is_meta or threading.current_thread() is not self._thread:
            return None
        try:
            if self._expert_options is not None and find.is_fused_experts(module, value):
                return self._quantize_experts(module, name, value, self._expert_options)
            if find.is_codes(value):
                self._park(value)
        except OSError as error:
            self.error = error
            raise
        return None

    def _park(self, value: Any) -> None:
        """Give each tensor inside `value` memory in a file. Aliases stay aliases."""
        tensors = [t for t in objects.tensors(value) if not torch_private.is_wrapper(t)]
        moved: dict[tuple[layout.Extent, layout.Form], Tensor] = {}
        places = [(layout.extent(t), layout.form(t)._replace(cls=Tensor)) for t in tensors]
        for tensor, place in zip(tensors, places, strict=True):
            # Small ones, such as a code book, may be shared with the library.
            if tensor.nbytes >= _SMALLEST_PARKED and disk.folder_of(tensor) is None:
                if place not in moved:
                    moved[place] = disk.parked(tensor, self._folder)
                with torch_private.unintercepted():
                    tensor.data = moved[place]

    def _quantize_experts(
        self, module: nn.Module, name: str, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Until loading is over, the module has a stand-in that takes no memory."""
        codes, quant_state = _quantize_in_slices(value.data, **options)
        self._park([codes, quant_state])
        self._experts[module, name] = codes, quant_state
        stand_in = nn.Parameter(value.new_zeros(()).expand(value.shape), requires_grad=False)
        hugging_face.mark_loaded(stand_in)
        return stand_in

    def finish_experts(self) -> None:
        for module in dict.fromkeys(module for module, _ in self._experts):
            from bitsandbytes.nn.parametrize import replace_parameter_4bit_prequantized

            for name in list(dict(module.named_parameters(recurse=False))):
                if (module, name) in self._experts:
                    codes, quant_state = self._experts.pop((module, name))
                    setattr(module, name, nn.Parameter(codes, requires_grad=False))
                    saved = quant_state.as_dict(packed=True)
                    replace_parameter_4bit_prequantized(module, name, saved, codes.device)
