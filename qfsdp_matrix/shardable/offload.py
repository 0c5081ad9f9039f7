"""While a model loads, moves each quantized layer to a file as soon as it is complete."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from . import backends, objects, torch_private
from .core import discovery, files, layout
from .core.packing import pack

# Smaller ones, such as a code book, may be shared with the library.
_SMALLEST_MOVED = 4096
_SLICE_ELEMENTS = 1 << 19  # a multiple of every block size

_this_thread = threading.local()


def current() -> "Offloader | None":
    """The one that watches this thread's load."""
    return getattr(_this_thread, "offloader", None)


class Offloader:
    """It lays a layer's tensors out as `prepare_` will, so that they are written only once."""

    def __init__(self, store: files.Store, expert_options: dict[str, Any] | None) -> None:
        self._store, self._expert_options = store, expert_options
        self._loading: nn.Module | None = None
        self._experts: dict[nn.Module, dict[str, tuple[Tensor, Any]]] = {}
        self._error: OSError | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Registering a tensor is the one step that all of transformers' quantizers share."""
        _this_thread.offloader = self
        try:
            with (
                modules.register_module_parameter_registration_hook(self._on_registering),
                modules.register_module_buffer_registration_hook(self._on_registering),
            ):
                yield
        finally:
            _this_thread.offloader = None
            if self._error:  # the loader may have caught it, and raised a vaguer one
                raise self._error
        for module in list(self._experts):
            self._finish_experts(module)

    def _on_registering(self, module: nn.Module, name: str, value: Tensor | None) -> Any:
        """Returns a tensor to register in place of `value`, or None."""
        if current() is not self or value is None or value.is_meta:
            return None
        self.turn_to(module)
        if not discovery.is_fused_experts(module, value):
            return None
        with self._unwatched():
            if self._expert_options is None:
                value.data = files.copied(value, self._store)
                return None
            quantized = _quantize_in_slices(value.data, **self._expert_options)
            self._experts.setdefault(module, {})[name] = quantized
            # Until all of the module's weights are there, it has one that takes no memory.
            placeholder = nn.Parameter(value.new_zeros(()).expand(value.shape), requires_grad=False)
            return _marked_as_loaded(placeholder)

    def turn_to(self, module: nn.Module) -> None:
        """The loader is at `module` now, so the one before may be complete."""
        before, self._loading = self._loading, module
        if before is None or before is module:
            return
        with self._unwatched():
            if before in self._experts and not any(p.is_meta for p in before.parameters()):
                self._finish_experts(before)
            if layer := discovery.layer_at(before):
                self._offload(layer)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        _this_thread.offloader = None
        try:
            yield
        except OSError as error:
            self._error = error
            raise
        finally:
            _this_thread.offloader = self

    def _offload(self, layer: discovery.Found) -> None:
        module = layer.parts[""]
        backend = backends.of(module)
        with _frozen([p for p in layer.parameters() if discovery.is_codes(p)]):
            tensors = objects.tensors(list(layer.values().values()))
            if not tensors or any(t.is_meta for t in tensors) or backend.why_not_ready(module):
                return
            backend.normalize_([module])
            packed = pack([layer], torch.uint8, self._store)
            values, codes = list(layer.values().values()), layer.codes()
        for tensor in layout.data_tensors(values).values():
            form = packed.forms[id(tensor)]._replace(cls=Tensor)
            assert form.region is not None
            region = packed.layout.regions[form.region]
            if len(region) >= _SMALLEST_MOVED or tensor is codes:
                with torch_private.unintercepted():
                    tensor.data = form.within(packed.parameter.data[region.start : region.stop])

    def _finish_experts(self, module: nn.Module) -> None:
        from bitsandbytes.nn.parametrize import replace_parameter_4bit_prequantized

        quantized = self._experts.pop(module)
        for name in [name for name, _ in module.named_parameters() if name in quantized]:
            codes, quant_state = quantized[name]
            setattr(module, name, nn.Parameter(codes, requires_grad=False))
            saved = quant_state.as_dict(packed=True)
            replace_parameter_4bit_prequantized(module, name, saved, codes.device)
        for each in (*module.modules(), *module.parameters()):
            _marked_as_loaded(each)


def _marked_as_loaded(value: Any) -> Any:
    """Or transformers would initialize it."""
    value._is_hf_initialized = True
    return value


@contextlib.contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    """A loader may leave codes trainable, and they are then no part of the bytes."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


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
