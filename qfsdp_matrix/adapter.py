"""The plug-in API: how a quantization library joins the matrix."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch
    from torch import nn

Calibrate = Callable[["nn.Module"], None]


class Unsupported(Exception):
    """Raised to pass on a library's own refusal, or where its documentation has no such path."""


@dataclass(frozen=True)
class Recipe:
    """One way to quantize a model. It states needs and claims, never an outcome."""

    name: str
    _: KW_ONLY
    trainable: bool = False
    """The quantized layers learn. Otherwise they are frozen, and LoRA adapters train on top."""
    saves_memory: bool = True
    """The library claims that the weights take fewer bytes than float ones."""
    quantizes: bool = True
    """False where the output should equal the float model's: a control, or an optimizer."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype of the float model that the adapter is given."""
    weight: Literal["tensor", "packed", "float"] = "tensor"
    """A tensor that stands for the values; opaque bytes; or a float weight, with no op cells."""
    experts: bool = False
    """The recipe also takes 3-D weights."""
    cuda_capability: tuple[int, int] | None = None
    """The oldest GPU that the recipe runs on. None means that it needs no GPU."""
    packages: tuple[str, ...] = ()
    """Requirements beyond the adapter's own, such as `mslk>=1` or `torchao>=0.15`."""
    install: str = ""
    """How to get `packages`, where a plain `pip install` does not."""
    optimizer_state: bool = False
    """It quantizes the state of AdamW, so `memory` counts that too."""
    emulated_below: tuple[int, int] | None = None
    """On older GPUs and on the CPU the adapter emulates the kernels, and the cells say so."""
    nvcc_below: tuple[int, int] | None = None
    """On older GPUs the library compiles its kernels as it runs."""
    fused_experts: bool = False
    """It is for transformers' fused experts, and runs only in the scenario of that name.

    Once `quantization_config` has loaded the model, `quantize_before_shard` is called on it too.
    """


class Adapter(ABC):
    """Calls one library the way that its documentation tells a user to."""

    name: str
    recipes: tuple[Recipe, ...]
    packages: tuple[str, ...] = ()
    """Distributions that must be installed. Their versions are recorded with the results."""
    modules: tuple[str, ...] = ()
    """The library's modules, imported once before the ranks are forked."""
    on_request: bool = False
    """Only `full` runs it without being asked by name."""

    @abstractmethod
    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        """Quantize an unsharded model and return it. This also builds the reference."""

    @abstractmethod
    def quantize_after_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        """Quantize a model that FSDP has already sharded, and return it."""

    def quantize_for_fsdp1(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        """Override where the library documents another call for a model bound for FSDP1."""
        return self.quantize_before_shard(model, recipe, calibrate)

    def preload(self, device: str) -> None:
        """Import the library. A failure here is reported at stage `import`."""
        for module in self.modules:
            importlib.import_module(module)

    def dequantize(self, weight: torch.Tensor) -> torch.Tensor | None:
        """The values that a tensor subclass stands for, or None if they cannot be had."""
        import torch

        if type(weight).dequantize is torch.Tensor.dequantize:
            return None
        return weight.dequantize()

    def quantization_config(self, recipe: Recipe) -> Any:
        """What `from_pretrained` takes for the recipe. With None, the loaded model is quantized."""
        return None

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        """The recipe, if any, of a checkpoint whose config.json has this `quantization_config`."""
        return None

    def structure(self, model: nn.Module, recipe: Recipe) -> Any:
        """What the library tells users to save beside the state dict, for `restore`."""
        return None

    def restore(self, model: nn.Module, recipe: Recipe, structure: Any) -> nn.Module:
        """Ready a float model for a checkpoint, in place of quantizing it."""
        raise NotImplementedError("an adapter that has `structure` needs `restore`")

    def after_step(self, model: nn.Module, recipe: Recipe) -> None:  # noqa: B027
        """What the library tells users to call after each step of the optimizer."""

    def optimizer(self, kind: str, recipe: Recipe) -> Callable[..., Any]:
        """The class to use for `SGD` or `AdamW`, where the library prescribes its own."""
        import torch

        optimizer: Callable[..., Any] = getattr(torch.optim, kind)
        return optimizer
