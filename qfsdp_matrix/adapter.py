"""The plug-in API: how a quantization library joins the matrix."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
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
    embeddings: bool = False
    """It is for `nn.Embedding`, and runs only in the scenario `transformer`."""
    published: bool = False
    """People download it quantized, so transformers loads it from a checkpoint in that format."""
    stack: Literal["transformers", "diffusers"] | None = None
    """Only that library loads it, so it runs only in the scenarios that go through that one."""
    architecture: Literal["llama", "gpt_oss"] = "llama"
    """Of the small transformers model that those scenarios give it."""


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

    def publish(self, model: nn.Module, recipe: Recipe, folder: Path) -> None:
        """For a published recipe: write the float transformers model as such a checkpoint."""
        raise NotImplementedError("an adapter with a published recipe needs `publish`")

    def recipe_of(self, saved: Mapping[str, Any]) -> str | None:
        """The recipe, if any, of a checkpoint whose config.json has this `quantization_config`."""
        return None

    def structure(self, model: nn.Module, recipe: Recipe) -> Any:
        """What the library tells users to save beside the state dict, for `restore`."""
        return None

    def restore(self, model: nn.Module, recipe: Recipe, structure: Any) -> nn.Module:
        """Ready a float model for a checkpoint, in place of quantizing it."""
        raise NotImplementedError("an adapter that has `structure` needs `restore`")

    def exporter(self, recipe: Recipe) -> Callable[[nn.Module, Path], None] | None:
        """The library's own call, if any, that writes a transformers model as safetensors."""
        return None

    def after_step(self, model: nn.Module, recipe: Recipe) -> None:  # noqa: B027
        """What the library tells users to call after each step of the optimizer."""

    def optimizer(self, kind: str, recipe: Recipe) -> Callable[..., Any]:
        """The class to use for `SGD` or `AdamW`, where the library prescribes its own."""
        import torch

        optimizer: Callable[..., Any] = getattr(torch.optim, kind)
        return optimizer


@dataclass(frozen=True)
class Calls:
    """A recipe's calls into its library. The matrix runs them, and scripts print their source.

    Each is a top-level function that imports the library itself, or a `partial` of one.
    """

    quantize: Callable[..., nn.Module] | None = None
    """Takes the model, and returns it. None leaves the weights as they are."""
    _: KW_ONLY
    calibrates: bool = False
    """`quantize` also takes `calibrate`."""
    after_shard: Callable[..., nn.Module] | None = None
    for_fsdp1: Callable[..., nn.Module] | None = None
    """These two replace `quantize` where the library has another call."""
    quantization_config: Callable[[], Any] | None = None
    sgd: Callable[..., Any] | None = None
    adamw: Callable[..., Any] | None = None
    after_step: Callable[[nn.Module], None] | None = None
    structure: Callable[[nn.Module], Any] | None = None
    restore: Callable[[nn.Module, Any], nn.Module] | None = None
    build: Callable[[str], None] | None = None
    """Compiles the library's kernels for a type of device. A script calls it before it forks."""
    dequantize: str = "dequantize"
    """The name of the weight's method."""

    def quantizer(self, sharded: bool, for_fsdp1: bool) -> Callable[..., nn.Module] | None:
        special = self.after_shard if sharded else self.for_fsdp1 if for_fsdp1 else None
        return special or self.quantize


class BuiltIn(Adapter):
    """An adapter whose recipes are `Calls`, so that its cells can be written as scripts."""

    @abstractmethod
    def calls(self, recipe: Recipe) -> Calls: ...

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        return self._quantize(model, recipe, calibrate)

    def quantize_after_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        return self._quantize(model, recipe, calibrate, sharded=True)

    def quantize_for_fsdp1(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        if self.calls(recipe).for_fsdp1:
            return self._quantize(model, recipe, calibrate, for_fsdp1=True)
        return self.quantize_before_shard(model, recipe, calibrate)

    def quantization_config(self, recipe: Recipe) -> Any:
        call = self.calls(recipe).quantization_config
        return call() if call else None

    def structure(self, model: nn.Module, recipe: Recipe) -> Any:
        call = self.calls(recipe).structure
        return call(model) if call else None

    def restore(self, model: nn.Module, recipe: Recipe, structure: Any) -> nn.Module:
        call = self.calls(recipe).restore
        return call(model, structure) if call else super().restore(model, recipe, structure)

    def after_step(self, model: nn.Module, recipe: Recipe) -> None:
        if call := self.calls(recipe).after_step:
            call(model)

    def optimizer(self, kind: str, recipe: Recipe) -> Callable[..., Any]:
        calls = self.calls(recipe)
        return {"SGD": calls.sgd, "AdamW": calls.adamw}[kind] or super().optimizer(kind, recipe)

    def _quantize(
        self,
        model: nn.Module,
        recipe: Recipe,
        calibrate: Calibrate,
        sharded: bool = False,
        for_fsdp1: bool = False,
    ) -> nn.Module:
        calls = self.calls(recipe)
        call = calls.quantizer(sharded, for_fsdp1)
        if call is None:
            return model
        return call(model, calibrate) if calls.calibrates else call(model)
