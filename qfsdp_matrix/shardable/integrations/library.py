"""What transformers and diffusers both do with a model's folder, each in its own way."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from ..core.layer import Layer
from ..export.state_dict import State
from ..objects import is_a, replaced
from . import peft


class Library(ABC):
    name: str
    model_base: str
    """The class from which its models derive."""
    weights_stem: str

    @abstractmethod
    def skeleton(self, model: Any, quantized: bool) -> Any:
        """On the meta device, the model that `from_pretrained` would build from a saved config."""

    @abstractmethod
    def as_in_a_file(self, model: Any, state: State, metadata: dict[str, str]) -> dict[str, Tensor]:
        """Whole blocks of a state dict, as `save_pretrained` writes them. Adds to `metadata`."""

    @abstractmethod
    def write_config(self, model: Any, base: Any, folder: Path, untied: bool) -> None:
        """Of `model`, which is `base` or its float skeleton."""

    @abstractmethod
    def write_adapters(self, model: Any, folder: Path) -> None:
        """Those that were put into the model itself, as by its `add_adapter`."""

    def check_release(self) -> None:  # noqa: B027
        """Raise if the installed release lacks what saving needs."""

    def ties(self, model: Any) -> dict[str, str]:
        """Each key that a file leaves out, and the key that has its values."""
        return {}

    def undo_renaming(self, model: Any, given: State, wanted: State) -> None:  # noqa: B027
        """Give `given` the entries of `wanted` that `save_pretrained` has renamed or split."""

    def saves_only_adapters(self, model: Any) -> bool:
        return False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around `from_pretrained`, so that it holds one weight at a time."""
        yield

    @contextlib.contextmanager
    def saving(self, model: Any, state: State) -> Iterator[None]:
        """Inside, the model's own `save_pretrained` writes `state`."""
        with replaced(model, state_dict=lambda *args, **kwargs: dict(state)):
            yield

    def check_loadable(self, model: Any, layers: Collection[Layer]) -> None:
        """Raise unless `from_pretrained` would put each quantized layer back where it is."""

        def refuse(what: str, reason: str) -> NoReturn:
            raise NotImplementedError(
                f"Saving {what} in its quantized format is not supported: {self.name} {reason}. "
                "Save a float model with shardable.save_pretrained(model, folder, merge=True), or "
                "take the library's tensors from shardable.full_state_dict."
            )

        by_module = {layer.module: layer for layer in layers if layer.backend.needs_a_quantizer}
        if not by_module:
            return
        quantizer, first = getattr(model, "hf_quantizer", None), next(iter(by_module.values()))
        if quantizer is None:
            refuse(first.label, "did not quantize it, and has no config to load it by")
        can_save = quantizer.is_serializable  # a property in diffusers
        if not (can_save() if callable(can_save) else can_save):
            refuse(first.label, f"cannot save what its {type(quantizer).__name__} makes")
        if is_a(quantizer, "transformers", "GptqHfQuantizer"):
            refuse(first.label, "has shifted its zero points on loading, and would do so again")
        expected = dict(self.skeleton(model, quantized=True).named_modules(remove_duplicate=False))
        for path, module in peft.base_modules(model):
            theirs = type(expected.get(path)).__name__
            if module in by_module and type(module).__name__.removeprefix("FSDP") != theirs:
                refuse(by_module[module].label, f"would load it as a plain {theirs}")


def model_class(model: nn.Module) -> Any:
    """Not the subclass that `fully_shard` makes."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
