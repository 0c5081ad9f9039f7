"""A prepared layer: takes its tensors out of its tables, and stands around each of its calls."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from . import adapters, attributes, libraries
from .carrier import Carrier
from .changes import Changes
from .find import CHILD, Found
from .guard import Guard
from .layout import Form, Layout
from .location import Location
from .saving import LibraryWays
from .torch_private import MODULES, write_count
from .views import Views
from .weights import Weights


class Layer:
    def __init__(
        self, found: Found, layout: Layout, forms: dict[int, Form], packed: Tensor, is_tied: bool
    ) -> None:
        self.label, self.parts = found.label, found.parts
        self.module = module = found.parts[""]
        values = found.values()
        self.slots = list(values)
        self.parameter_count = libraries.parameter_count(values)
        self.carrier = Carrier(self).train(module.training)
        self.weights = Weights(self.label, Location(self.carrier, layout))
        self.changes = Changes(self, is_tied)
        self.guard = Guard(self.label, module)
        self.ways = LibraryWays(self.label, self.parts, self.slots)
        self._is_parametrized = parametrize.is_parametrized(module)
        self._may_need_workaround = self._is_parametrized or libraries.casts_its_bias(module)
        self._own_forward: Callable[..., Any] | None = vars(module).get("forward")

        for path, part in self.parts.items():
            vars(part)["extra_repr"] = partial(_extra_repr, part.extra_repr)
            indices = {slot.name: i for i, slot in enumerate(self.slots) if slot.part == path}
            if indices:
                attributes.route_(part, self, indices)
        self.hold(layout, packed, list(values.values()), forms)
        module.add_module(CHILD, self.carrier)
        vars(module)["forward"] = self.forward
        vars(module)["register_parameter"] = self.register_parameter

    def hold(
        self, layout: Layout, packed: Tensor, values: list[Any], forms: dict[int, Form]
    ) -> None:
        """From now on `packed` has the bytes of `values`, and the layer's tables have nothing."""
        for slot in self.slots:
            own = vars(self.parts[slot.part])
            own.pop(slot.name, None)
            if slot.table:
                # torch passes over a None, and it shows modelopt that the name is still torch's.
                # `update` avoids the __setitem__ of modelopt's table, which would quantize.
                own[slot.table].update({slot.name: None})
        self.weights.location.layout = layout
        self.weights.rest(values, forms)
        setattr(self.carrier, layout.name, packed)

    @property
    def layout(self) -> Layout:
        return self.weights.location.layout

    @property
    def is_sharded(self) -> bool:
        return self.weights.location.is_sharded

    def packed(self) -> Tensor:
        return self.weights.location.packed()

    def modules(self) -> list[nn.Module]:
        return [self.carrier, *self.parts.values()]

    def distrust(self) -> None:
        """The bytes may change now, so forget all that was learnt from them."""
        self.weights.location.distrust()
        self.guard.drop_caches()
        libraries.drop_caches_(self.module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        child = self.module.__dict__[MODULES][CHILD]
        if type(child) is Carrier:
            return self.run(args, kwargs)
        return child(*args, **kwargs)  # either generation has made it a unit of its own

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """On a GPU the host's time is often the whole cost, so every line here counts."""
        module, weights = self.module, self.weights
        forward = self._own_forward or partial(type(module).forward, module)
        workaround = self._workaround(args) if self._may_need_workaround else None
        if is_dynamo_compiling():
            if workaround or not weights.are_real_when_compiled():
                return self._run_uncompiled(args, kwargs)
            return forward(*args, **kwargs)
        if workaround:
            forward = workaround(module)(forward)
        if args and type(args[0]) is DTensor:
            raise self.no_tensor_parallel()

        views = weights.refresh()
        # Most calls follow one another with nobody touching the weights, and can skip this.
        is_checked = weights.were_read or weights.location.is_sharded
        if views is None or (is_checked and not views.is_intact()):
            views = self._renewed_views()
        weights.were_read = False
        writes = write_count(views.all_bytes)
        weights.calls.append(None)
        try:
            output = forward(*args, **kwargs)
        except RuntimeError as error:
            self._explain_mixed_precision(error, args)
            raise
        finally:
            weights.calls.pop()
        if write_count(views.all_bytes) != writes:
            raise self.guard.refusal("rewrites one of its frozen tensors")
        if not views.is_intact():
            weights.were_read = True  # so the next call takes the change up
            # Unless it was checked, someone may have changed a weight that they had kept.
            if is_checked and not views.were_only_moved():
                raise self.guard.refusal("rewrites one of its frozen tensors")
        if self.guard.assigned:
            self.guard.inspect(views, (args, kwargs, output))
        if views.is_a_copy:
            weights.release()
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run(args, kwargs)

    def _workaround(self, args: tuple[Any, ...]) -> Callable[[Any], Any] | None:
        """What this call has to run inside, if it would otherwise go wrong with no error."""
        if self._is_parametrized:
            return adapters.applied_once if adapters.are_on_parameters(self.module) else None
        if self.is_sharded and libraries.would_cast(self.module, args):
            return libraries.bias_shielded
        return None

    def _renewed_views(self) -> Views:
        self.changes.keep()
        if self.is_sharded:
            self.weights.release()  # as for a float model, a change to a gathered weight is lost
        if (views := self.weights.refresh()) is None:
            raise NotImplementedError(self.weights.problem())
        return views

    def _explain_mixed_precision(self, error: RuntimeError, args: tuple[Any, ...]) -> None:
        """A policy casts the inputs, but a weight in bytes keeps the dtype it was quantized in."""
        dtype = getattr(args[0], "dtype", None) if args else None
        about_dtypes = re.search("same dtype|scalar type|should be the same", str(error))
        if about_dtypes and dtype in (torch.bfloat16, torch.float16):
            raise NotImplementedError(
                f"A {dtype} input is not supported by the library of {self.label}, and FSDP's "
                f"mixed precision cannot cast its quantized weight. Cast the model to {dtype} "
                f"before quantizing it, or run it under torch.autocast. The library said: {error}"
            ) from error

    def register_parameter(self, name: str, parameter: nn.Parameter | None) -> None:
        if name.startswith(f"{CHILD}."):  # ColwiseParallel, splitting the bytes as if by rows
            raise self.no_tensor_parallel()
        type(self.module).register_parameter(self.module, name, parameter)

    def no_tensor_parallel(self) -> NotImplementedError:
        return NotImplementedError(
            f"Tensor parallel is not supported on {self.label}, which is prepared for sharding. "
            "Leave it out of the plan, and shard it with FSDP alone."
        )

    def __getstate__(self) -> dict[str, Any]:
        self.changes.keep()
        return vars(self)


def _extra_repr(original: Callable[[], str]) -> str:
    try:
        return original()
    except NotImplementedError:  # it prints a scale
        return ""


def layers_of(model: nn.Module) -> list[Layer]:
    return [module.layer for module in model.modules() if isinstance(module, Carrier)]
