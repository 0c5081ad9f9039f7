"""A prepared layer: takes its tensors out of its tables, and stands around each use of them."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from .. import backends, objects, patches
from ..torch_private import MODULES, PARAMETERS
from . import attributes, discovery, files, gradients
from .attributes import DELETED
from .carrier import Carrier
from .discovery import CHILD, Found
from .guard import Guard, refusal
from .layout import Layout
from .location import Location
from .original import Original
from .packing import Packed, pack
from .views import Views, is_alias
from .weights import Weights


class Layer:
    def __init__(self, found: Found, packed: Packed, is_tied: bool) -> None:
        patches.install()
        self.label, self.parts = found.label, found.parts
        self.module = module = found.parts[""]
        self.backend = backends.of(module)
        values = found.values()
        self.slots = list(values)
        parameters = [value for slot, value in values.items() if slot.table == PARAMETERS]
        self.parameter_count = sum(map(self.backend.count, parameters))
        self.carrier = Carrier(self).train(module.training)
        self.original = Original(self.label, self.parts, self.slots)
        self._guard = Guard(self.label, module)
        self._is_tied = is_tied
        self._may_wrap_calls = self.backend.may_wrap_calls(module)
        self._rounds_inputs = self.backend.rounds_inputs(module)
        self._own_forward: Callable[..., Any] | None = vars(module).get("forward")

        for path, part in self.parts.items():
            vars(part)["extra_repr"] = partial(_extra_repr, part.extra_repr)
            indices = {slot.name: i for i, slot in enumerate(self.slots) if slot.part == path}
            if indices:
                attributes.route_(part, self, indices)
        self._hold(packed, list(values.values()))
        module.add_module(CHILD, self.carrier)
        vars(module)["forward"] = self.forward
        vars(module)["register_parameter"] = self.register_parameter

    def _hold(self, packed: Packed, values: list[Any]) -> None:
        """From now on `packed` has the bytes of `values`, and the layer's tables have nothing."""
        for slot in self.slots:
            own = vars(self.parts[slot.part])
            own.pop(slot.name, None)
            if slot.table:
                # torch passes over a None, and it shows modelopt that the name is still torch's.
                # `update` avoids the __setitem__ of modelopt's table, which would quantize.
                own[slot.table].update({slot.name: None})
        location = Location(self.carrier, packed.layout)
        self.weights = Weights(self.label, location, values, packed.forms)
        setattr(self.carrier, packed.layout.name, packed.parameter)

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

    def store_as_(self, layout: Layout) -> None:
        """Before sharding: the parameter has been given the dtype and header of `layout`."""
        packed = self.packed()
        self.invalidate()
        self.weights.release()
        delattr(self.carrier, self.layout.name)
        self.weights.location.layout = layout
        setattr(self.carrier, layout.name, packed)

    def invalidate(self) -> None:
        """The bytes may change now, so forget all that was learnt from them."""
        self.weights.location.invalidate()
        self._guard.drop_caches()
        self.backend.drop_caches_(self.module)

    # Calls.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        child = self.module.__dict__[MODULES][CHILD]
        if type(child) is Carrier:
            return self.run(args, kwargs)
        return child(*args, **kwargs)  # either FSDP version has made it a unit of its own

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """On a GPU the host's time is often the whole cost, so every line here counts."""
        module = self.module
        forward = self._own_forward or partial(type(module).forward, module)
        wrapped = None
        if self._may_wrap_calls:
            wrapped = self.backend.wrap_call(module, forward, args, self.is_sharded)
        if is_dynamo_compiling():
            if wrapped or not self.weights.are_real_when_compiled():
                return self._run_uncompiled(args, kwargs)
            if self._rounds_inputs and torch.is_grad_enabled():
                return self._run_uncompiled(args, kwargs)  # where a cut gradient can be seen
            return forward(*args, **kwargs)
        if args and type(args[0]) is DTensor:
            raise self._no_tensor_parallel()

        views = self.weights.sound_views() or self._renewed_views()
        try:
            output = self.weights.call(views, wrapped or forward, args, kwargs)
        except RuntimeError as error:
            self._explain_mixed_precision(error, args)
            raise
        if self._guard.assigned:
            self._guard.inspect(views, (args, kwargs, output))
        if self.is_sharded and gradients.are_cut(module, args, output):
            return gradients.Refusal.apply(output, args[0], self.label)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run(args, kwargs)

    def _renewed_views(self) -> Views:
        self.commit()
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

    # Changes to the weights, as by merging an adapter or by OLoRA.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def assign(self, index: int, value: Any) -> None:
        weights = self.weights
        values = weights.current()
        if is_alias(value, values[index]):
            return
        if weights.calls:
            raise refusal(self.label, f"replaces its {self._name(index)}")
        if any(isinstance(tensor, DTensor) for tensor in objects.tensors(value)):
            raise self._no_tensor_parallel()
        if self.is_sharded:
            weights.forget()  # peft's merge has changed the old weight's attributes by now
            weights.refresh()
            raise self._too_late(index)
        if weights.views is None:
            raise NotImplementedError(weights.problem())
        values[index] = value
        # At once where that is possible, or a whole model's new weights would pile up in memory.
        # peft's merge assigns the scales first, while the old weight is marked as not quantized.
        if all(each is not DELETED and self.backend.is_finished(each) for each in values):
            self._pack_again(values)

    def note_assignment(self, part: nn.Module, name: str, value: Any) -> None:
        """Before an attribute that is not carried is set."""
        if self.weights.calls:
            self._guard.note(part, name, value)

    def commit(self) -> None:
        """Put into the bytes whatever was done to the library's objects."""
        if is_dynamo_compiling() or self.weights.calls:
            return
        registered = self._registered()
        if self.is_sharded:
            if registered:
                raise self._too_late(min(registered))
        elif (real := self.weights.refresh()) is not None:
            self.backend.drop_scratch_(self.module)
            if registered or not real.is_untouched():
                self._pack_again([registered.get(i, old) for i, old in enumerate(real.values)])

    def may_have_changed(self) -> bool:
        """Quick, but it misses a change to a weight that someone kept from before the last call."""
        return self.weights.were_read or bool(self._registered())

    def _registered(self) -> dict[int, Any]:
        """What was put straight into a module's table of parameters or buffers, by index."""
        found = {}
        for index, (part, name, table) in enumerate(self.slots):
            if table and (value := self.parts[part].__dict__[table].get(name)) is not None:
                found[index] = value
        return found

    def _pack_again(self, values: list[Any]) -> None:
        """Into new memory, so that a weight that someone has kept still has its old values."""
        for index, value in enumerate(values):
            if value is DELETED:
                raise NotImplementedError(
                    f"Deleting {self._name(index)} of {self.label} is not supported once it is "
                    "prepared for sharding. Assign a new one."
                )
        self.invalidate()
        old = self.packed()
        with self.original.restored(values, {}):
            found = Found(self.label, self.parts, only=self.slots)
            discovery.check(found, frozen=values)
            self.backend.normalize_([self.module])
            packed = pack([found], self.layout.dtype, files.store_of(old))
            values = self.original.values()
        if not self._is_tied and old.device == packed.parameter.device:
            old.data = packed.parameter  # an optimizer may hold the parameter
            packed = packed._replace(parameter=old)
        self._is_tied = False
        delattr(self.carrier, self.layout.name)
        self._hold(packed, values)

    def register_parameter(self, name: str, parameter: nn.Parameter | None) -> None:
        if name.startswith(f"{CHILD}."):  # ColwiseParallel, splitting the bytes as if by rows
            raise self._no_tensor_parallel()
        type(self.module).register_parameter(self.module, name, parameter)

    def _name(self, index: int) -> str:
        return objects.dotted(self.slots[index][:2])

    def _too_late(self, index: int) -> NotImplementedError:
        return NotImplementedError(
            f"Replacing {self._name(index)} of {self.label} is not supported once it is "
            "sharded. To merge adapters, use shardable.save_pretrained(merge=True) or "
            "shardable.float_weights. To load new weights, use shardable.load_full_state_dict_."
        )

    def _no_tensor_parallel(self) -> NotImplementedError:
        return NotImplementedError(
            f"Tensor parallel is not supported on {self.label}, which is prepared for sharding. "
            "Leave it out of the plan, and shard it with FSDP alone."
        )

    def __getstate__(self) -> dict[str, Any]:
        self.commit()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        patches.install()  # this may be another process
        vars(self).update(state)


def _extra_repr(original: Callable[[], str]) -> str:
    try:
        return original()
    except NotImplementedError:  # it prints a scale
        return ""


def layers_of(model: nn.Module) -> list[Layer]:
    return [module.layer for module in model.modules() if isinstance(module, Carrier)]


def unprepared(model: nn.Module) -> list[Found]:
    return discovery.layers(model, (m for layer in layers_of(model) for m in layer.modules()))
