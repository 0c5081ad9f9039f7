"""Every patch of another library, and `enable`.

They are installed when the first layer is prepared, or by `enable`. Each is a function in
`integrations`, which gets the original and its arguments. Without `enable`, it only calls the
original unless the model is prepared. Nothing here imports a library, or a patch before its use.
"""

import functools
import importlib
import warnings
from typing import Any, NamedTuple, Self

from ..startup.wrapping import Wrapper, wrap
from . import notice


class Patch(NamedTuple):
    module: str
    target: str
    wrapper: str
    needed_for: str
    """The releases in which the need was seen, and what goes wrong without it."""


PATCHES = (
    Patch(
        "torch.distributed.fsdp._fully_shard._fully_shard",
        "fully_shard",
        "fsdp.fully_shard",
        "any torch: `enable` prepares the model there",
    ),
    Patch(
        "torch.distributed.fsdp._fully_shard._fsdp_param",
        "FSDPParam.__init__",
        "fsdp.init_fsdp2_parameter",
        "torch 2.11 and 2.12: FSDP2 takes only floats, which it casts",
    ),
    Patch(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        "FSDPState._init_shared_state",
        "fsdp.start_fsdp2",
        "torch 2.11 to 2.13: after a failed backward, FSDP2 uses weights from before a load",
    ),
    Patch(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        "FullyShardedDataParallel.__init__",
        "fsdp.init_fsdp1",
        "any torch: FSDP1 takes only floats, and one dtype in each unit",
    ),
    Patch(
        "torch.distributed.fsdp._runtime_utils",
        "_share_state_and_init_handle_attrs",
        "fsdp.start_fsdp1",
        "any torch: `enable` says what it did before the first step",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict",
        "_get_model_state_dict",
        "torch_checkpoints.get_state",
        "any torch: a whole state dict would have the prepared layers' bytes",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict",
        "_load_model_state_dict",
        "torch_checkpoints.set_state",
        "any torch: a whole state dict in the library's format would not load",
    ),
    Patch(
        "accelerate.accelerator",
        "Accelerator.prepare",
        "accelerate.prepare",
        "accelerate 1.13 to 1.16: it leaves 4-bit weights out of FSDP2",
    ),
    Patch(
        "accelerate.accelerator",
        "Accelerator.save_model",
        "accelerate.save_model",
        "any accelerate: it writes the prepared layers' bytes",
    ),
    Patch(
        "accelerate.utils.fsdp_utils",
        "_get_model_state_dict",
        "accelerate_checkpoints.get_checkpoint_state",
        "accelerate 1.11 to 1.13: an FSDP2 checkpoint has only rank 0's shard of each adapter",
    ),
    Patch(
        "accelerate.utils.fsdp_utils",
        "load_fsdp_model",
        "accelerate_checkpoints.load_checkpoint",
        "accelerate 1.11 to 1.16: a checkpoint's adapters are not loaded",
    ),
    Patch(
        "accelerate.utils.fsdp_utils",
        "load_fsdp_optimizer",
        "accelerate_checkpoints.load_optimizer",
        "accelerate 1.11, and to 1.16 under FSDP1: a sharded checkpoint's moments are not loaded",
    ),
    Patch(
        "transformers.modeling_utils",
        "PreTrainedModel.save_pretrained",
        "pretrained.save_pretrained",
        "any transformers: it writes the prepared layers' bytes",
    ),
    Patch(
        "transformers.modeling_utils",
        "PreTrainedModel.num_parameters",
        "pretrained.num_parameters",
        "any transformers: it counts bytes",
    ),
    Patch(
        "transformers.modeling_utils",
        "caching_allocator_warmup",
        "pretrained.unless_offloading",
        "any transformers: loading reserves GPU memory for the whole model",
    ),
    Patch(
        "transformers.quantizers.auto",
        "get_hf_quantizer",
        "transformers.choose_quantizer",
        "transformers 5.27: it dequantizes a published checkpoint, or loads it so as not to train",
    ),
    Patch(
        "transformers.trainer",
        "Trainer.save_model",
        "transformers.save_model",
        "transformers 5.5 to 5.27: it writes nothing under SHARDED_STATE_DICT",
    ),
    Patch(
        "diffusers.models.modeling_utils",
        "ModelMixin.save_pretrained",
        "pretrained.save_pretrained",
        "any diffusers: it writes the prepared layers' bytes",
    ),
    Patch(
        "diffusers.models.modeling_utils",
        "ModelMixin.num_parameters",
        "pretrained.num_parameters",
        "any diffusers: it counts bytes",
    ),
    Patch(
        "diffusers.models.model_loading_utils",
        "_caching_allocator_warmup",
        "pretrained.unless_offloading",
        "any diffusers: loading reserves GPU memory for the whole model",
    ),
    Patch(
        "accelerate.big_modeling",
        "dispatch_model",
        "pretrained.unless_offloading",
        "any diffusers: loading ends by moving the whole model to the GPU",
    ),
    Patch(
        "diffusers.models.model_loading_utils",
        "load_model_dict_into_meta",
        "diffusers.load_weights",
        "any diffusers: its quantizers set weights past torch's hooks",
    ),
    Patch(
        "peft.peft_model",
        "PeftModel.__init__",
        "peft.init_model",
        "any peft: prompt tuning of a published checkpoint would be stopped as a full fine-tune",
    ),
    Patch(
        "peft.peft_model",
        "PeftModel.save_pretrained",
        "peft.save_pretrained",
        "any peft: an adapter beside its merged model is applied twice, and FSDP1 may hang",
    ),
    Patch(
        "peft.utils.other",
        "prepare_model_for_kbit_training",
        "peft.prepare_for_kbit_training",
        "any peft: it casts bytes that are held as 16-bit floats",
    ),
    Patch(
        "peft.tuners.tuners_utils",
        "BaseTuner._inject_parameters",
        "peft.inject_parameters",
        "peft 0.22: it does not find packed experts that are prepared",
    ),
    Patch(
        "peft.tuners.lora.layer",
        "ParamWrapper._activate_lora",
        "peft.activate_on_parameter",
        "peft 0.22: an adapter on 4-bit experts is ignored, or added again at every call",
    ),
    Patch(
        "peft.tuners.lora.layer",
        "ParamWrapper.merge",
        "peft.merge_into_parameter",
        "peft 0.18 to 0.22: merging drops an adapter on 4-bit experts",
    ),
)


class Enabled:
    """What `enable` returns. As a context manager, it ends with its block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _enabled.remove(self)
        if not _enabled:
            notice.stop()


_enabled: list[Enabled] = []


def enable() -> Enabled:
    """From now on, prepare each quantized model as FSDP shards it, with FSDP's settings."""
    install()
    if not _enabled:
        notice.start()
    _enabled.append(Enabled())
    return _enabled[-1]


def is_enabled() -> bool:
    return bool(_enabled)


@functools.cache
def install() -> None:
    for patch in PATCHES:
        wrapper = functools.partial(_call, patch.wrapper)
        wrap(patch.module, patch.target, wrapper, if_missing=functools.partial(_warn, patch))


def _call(path: str, /, *args: Any, **kwargs: Any) -> Any:
    return _wrapper(path)(*args, **kwargs)


@functools.cache
def _wrapper(path: str) -> Wrapper:
    module, _, name = path.partition(".")
    found: Wrapper = getattr(importlib.import_module(f".integrations.{module}", __package__), name)
    return found


def _warn(patch: Patch) -> None:
    warnings.warn(
        f"shardable cannot patch {patch.target}, as this release of {patch.module} has none. "
        f"It was needed for {patch.needed_for}.",
        stacklevel=1,
    )
