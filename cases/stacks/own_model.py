"""The user's own model: `hf:NAME_OR_DIR` or `FILE.py:FACTORY`."""

import gc
import importlib.util
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qfsdp_matrix.suite import Case, ModelSpec, UsageError, locators

from ..kit import models
from ..kit.setups import Setup
from ..kit.torch_private import tree_leaves, tree_map_only
from . import diffusers_folder
from .dropout import without_dropout

HF = "hf:"
_DIFFUSERS = ("diffusers",)
_BYTES_PER_RANK = 500 * 2**20
_Sample = Callable[[torch.Generator, int], Tensor]


def locate(text: str | None, layers: int | None) -> ModelSpec | None:
    """What --model and --layers name, in a form that holds in any working directory."""
    if not text:
        if layers:
            raise UsageError("--layers needs --model hf:NAME_OR_DIR")
        return None
    if not text.startswith(HF):
        return ModelSpec(locators.absolute(text), layers)
    if (folder := Path(text.removeprefix(HF)).expanduser()).is_dir():
        text = f"{HF}{folder.resolve()}"
        with suppress(ValueError):  # `inspect` says what is wrong with its config
            if diffusers_folder.find(folder):
                return ModelSpec(text, layers, _DIFFUSERS)
    saved = None
    with suppress(Exception):  # `inspect` says what is wrong with it
        from . import hugging_face

        saved = hugging_face.saved_quantization(text.removeprefix(HF))
    return ModelSpec(text, layers, ("transformers",), saved)


def _is_of_transformers(spec: ModelSpec) -> bool:
    return "transformers" in spec.packages


def takes(spec: ModelSpec, case: Case, stack: str | None) -> bool:
    """Only a library's own model goes through its scenarios, and a quantized one comes so."""
    if stack and stack not in spec.packages:
        return False
    return spec.quantization is None or case.order == "before"


def modify(setup: Setup, spec: ModelSpec, accelerated: bool) -> Setup:
    setup = replace(setup, model=_blueprint(spec, hide_head=not (accelerated or spec.quantization)))
    if spec.quantization is None:
        return setup
    from . import quantized_checkpoint

    return quantized_checkpoint.modify(setup, spec, spec.locator.removeprefix(HF))


def _made(spec: ModelSpec, weights: bool = True) -> tuple[nn.Module, Any]:
    """A model that is not transformers', and the example of its inputs, if it has one."""
    if spec.packages == _DIFFUSERS:
        folder = diffusers_folder.find(Path(spec.locator.removeprefix(HF)))
        assert folder
        return diffusers_folder.build(folder, spec.layers, weights)
    match made := locators.load(spec.locator)():
        case nn.Module():
            return made, None
        case (nn.Module() as model, Tensor() | tuple() | list() | Mapping() as example):
            return model, example
    raise UsageError(
        "the factory must return an nn.Module, or a pair of one and an example input: a tensor,"
        f" or a tuple or a dict of its arguments. It returned a {type(made).__name__}"
    )


def _arguments(example: Any) -> tuple[Tensor | None, Callable[[Tensor], Any]]:
    """The first tensor, which is drawn afresh for each batch, and the inputs given one such."""
    if example is None or isinstance(example, Tensor):
        return example, lambda batch: ((batch,), {})
    inputs = ((), dict(example)) if isinstance(example, Mapping) else (tuple(example), {})
    first = next((leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), None)
    if first is None:
        raise UsageError("the factory's example input has no tensor in it")
    return first, lambda batch: tree_map_only(Tensor, lambda t: batch if t is first else t, inputs)


def _blueprint(spec: ModelSpec, hide_head: bool) -> models.Blueprint:
    _, arguments = _arguments(None)
    if _is_of_transformers(spec):
        from . import hugging_face

        name = spec.locator.removeprefix(HF)

        def make() -> nn.Module:
            model = hugging_face.build(name, spec.layers, spec.quantization is not None)
            return hugging_face.with_float_head(model) if hide_head else model

        sample: _Sample = partial(models.tokens, vocabulary=hugging_face.vocabulary(name))
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, example = _made(spec)
        first, arguments = _arguments(example)
        sample = _like(model, first)

        def make() -> nn.Module:
            return without_dropout(_made(spec)[0])

    def build() -> nn.Module:
        gc.collect()  # hooks and FSDP's state keep the last model in a cycle
        return make()

    return models.Blueprint(
        spec.locator, build, sample, _disturb, foreign=True, arguments=arguments
    )


def _like(model: nn.Module, example: Tensor | None) -> _Sample:
    """Random batches like the example or, with none, for the model's first layer."""
    if example is None:
        first = next((m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding)), None)
        if isinstance(first, nn.Embedding):
            return partial(models.tokens, vocabulary=first.num_embeddings)
        return partial(models.features, width=first.in_features if first else 1)
    shape = example.shape
    if example.is_floating_point():
        return lambda generator, rank: torch.randn(shape, generator=generator) * (1.5 + rank % 3)
    limit = 2 if example.is_meta else max(int(example.max()) + 1, 2)
    return lambda generator, rank: torch.randint(limit, shape, generator=generator)


@torch.no_grad()
def _disturb(model: nn.Module) -> None:
    vars(model)["disturbed"] = True
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.mul_(torch.rand_like(parameter).mul_(0.5).add_(0.5))


def inspect(spec: ModelSpec, loads: Collection[tuple[int, int]], free_bytes: int) -> str:
    """Refuse a model that cannot be tested here. Return the name to publish for it."""
    hub = spec.locator.startswith(HF)
    for package in spec.packages:
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"--model hf: needs {package}: pip install {package}")
    if not hub and locators.file_of(spec.locator) is None:
        raise UsageError(f"--model takes hf:NAME_OR_DIR or FILE.py:FACTORY, not {spec.locator!r}")
    if spec.layers and not hub:
        raise UsageError("--layers rebuilds a model from its config, so it needs --model hf:...")
    logging.disable(logging.WARNING)  # transformers imports the backends, which greet the terminal
    try:
        _refuse_unfit(skeleton(spec), loads, free_bytes)
        if _is_of_transformers(spec) and not spec.layers:
            from . import hugging_face

            hugging_face.fetch_weights(spec.locator.removeprefix(HF))
    except UsageError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip()}"
        raise UsageError(f"cannot load the model {spec.locator}: {reason}") from None
    finally:
        logging.disable(logging.NOTSET)
    name = locators.public_name(spec.locator)
    if hub and (folder := Path(spec.locator.removeprefix(HF))).is_dir():
        name = HF + folder.resolve().name
    return f"{name} --layers {spec.layers}" if spec.layers else name


def skeleton(spec: ModelSpec) -> nn.Module:
    """The model on the meta device, so that even a huge one is measured at once."""
    if _is_of_transformers(spec):
        from . import hugging_face

        with torch.device("meta"):
            model = hugging_face.from_config(spec.locator.removeprefix(HF), spec.layers)
        return hugging_face.with_float_head(model)  # type: ignore[no-any-return]
    try:
        with torch.device("meta"):
            model, example = _made(spec, weights=False)
    except (RuntimeError, NotImplementedError):  # it reads a tensor's values as it builds
        model, example = _made(spec, weights=False)
    _arguments(example)
    return model


def _refuse_unfit(model: nn.Module, loads: Collection[tuple[int, int]], free_bytes: int) -> None:
    if not any(isinstance(module, nn.Linear) for module in model.modules()):
        raise UsageError(
            "the model has nothing to quantize: the recipes act on nn.Linear, and it has none"
        )
    count = sum(parameter.numel() for parameter in model.parameters())
    needs = ((ranks * (count * each + _BYTES_PER_RANK), ranks) for ranks, each in loads)
    needed, ranks = max(needs, default=(0, 0))
    if needed > free_bytes:
        raise UsageError(
            f"the model is too large for this machine: {count / 1e6:,.0f}M parameters on {ranks}"
            f" ranks need about {needed / 2**30:,.1f} GiB, of {free_bytes / 2**30:.1f} free."
            " Try --layers 1, a smaller --world-size, a recipe with frozen weights, or checks"
            " other than optimizer, training_loop, resume and reshard"
        )
