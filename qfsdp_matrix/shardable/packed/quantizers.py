"""transformers' quantizers, changed to load packed weights. Tested on transformers 5.27."""
# mypy: allow-subclassing-any

import re
from typing import Any

import torch
from safetensors import safe_open
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ..objects import is_a
from . import compressed_tensors, fp8, mxfp4
from .freezing import freeze_


class PackingFp8(FineGrainedFP8HfQuantizer):
    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model, **kwargs)
        for layer in list(filter(fp8.has_codes, model.modules())):
            fp8.pack_(layer, model.config.dtype)
        freeze_(model)


class PackingMxfp4(Mxfp4HfQuantizer):
    is_trainable = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        skipped = self.quantization_config.modules_to_not_convert
        for path, module in model.named_modules():
            is_experts = is_a(module, "transformers", "GptOssExperts")
            if is_experts and should_convert_module(path, skipped):
                mxfp4.expect_(module)

    def get_weight_conversions(self) -> list[Any]:
        return []

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for experts in list(filter(mxfp4.is_expected, model.modules())):
            mxfp4.pack_(experts, model.config.dtype)
        freeze_(model)


class PackingCompressedTensors(CompressedTensorsHfQuantizer):
    loses_tensors = False
    """transformers has not loaded all that the checkpoint has of the fused experts."""

    def is_serializable(self) -> bool:
        return not self.loses_tensors

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        from compressed_tensors.offload import as_single_threaded

        # It would share the work among the ranks, and send them weights that are still empty.
        with as_single_threaded():
            super()._process_model_before_weight_loading(model, **kwargs)
        names, scale_dtype = _read_headers(checkpoint_files or ())
        if scale_dtype is None:
            return
        # A cast would change the weights that they decode to.
        for layer in filter(compressed_tensors.is_compressed, model.modules()):
            if layer.weight_scale.itemsize > 1:
                layer.weight_scale.data = layer.weight_scale.data.to(scale_dtype)
        self._expect_experts(model, names, scale_dtype)

    def _expect_experts(self, model: Any, names: list[str], scale_dtype: torch.dtype) -> None:
        from transformers.integrations.compressed_tensors import get_experts_scheme

        of_one = [name for name in names if re.search(r"experts\.0\.\w+\.\w+_scale$", name)]
        projections = sum(name.endswith(".weight_scale") for name in of_one)
        fused = list(filter(compressed_tensors.are_fused_experts, model.modules()))
        are_all_quantized = projections == 3 * len(fused)
        if are_all_quantized:
            config = self.compressor.quantization_config
            scheme = get_experts_scheme(config).model_copy()
            scheme.format = scheme.format or config.format
            for experts in fused:
                compressed_tensors.expect_(experts, scheme, scale_dtype)
        of_activations = any(".input_" in name for name in of_one)
        self.loses_tensors = bool(fused and of_one) and (of_activations or not are_all_quantized)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        compressed_tensors.pack_(model, model.config.dtype)
        freeze_(model)


def _read_headers(files: Any) -> tuple[list[str], torch.dtype | None]:
    """The names of a checkpoint's tensors, and the dtype of its weights' scales."""
    names, dtype = [], None
    for path in files:
        if str(path).endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                names += file.keys()
                scales = [name for name in file.keys() if name.endswith(".weight_scale")]  # noqa: SIM118
                dtype = file.get_tensor(scales[0]).dtype if scales else dtype
    # One-byte scales keep their dtype in any case.
    return names, torch.bfloat16 if dtype and dtype.itemsize == 1 else dtype


PACKING: dict[type, type] = {
    FineGrainedFP8HfQuantizer: PackingFp8,
    Mxfp4HfQuantizer: PackingMxfp4,
    CompressedTensorsHfQuantizer: PackingCompressedTensors,
}


def needs_packing(quantizer: Any) -> bool:
    """For a quantizer that has looked at the machine, in a job that did not ask for floats."""
    if type(quantizer) not in PACKING or not quantizer.pre_quantized:
        return False
    config = quantizer.quantization_config
    if isinstance(quantizer, FineGrainedFP8HfQuantizer):
        # With a fit GPU its own layers compute and train. Its decoder takes no FP4 experts.
        return bool(config.dequantize and config.expert_dtype != "fp4")
    if isinstance(quantizer, CompressedTensorsHfQuantizer):
        has_own_kernels = config.use_optimized_inference
        return bool(config.is_quantization_compressed) and not (
            config.dequantize or has_own_kernels
        )
    return True
