"""A prepared layer: its bytes as one plain parameter, and the library's objects over them.

Each call gets new objects, which view the bytes that FSDP has gathered. Autograd may keep those:
FSDP frees the memory under them after the forward, and gathers into it again for the backward.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor

from . import libraries, objects, torch_private
from .absent import Absent
from .find import CHILD, Found
from .guard import Guard
from .layout import Form, Layout
from .saving import LibraryWays, check_entry

# What vectorized kernels assume of an address, and what FSDP1 gives with use_orig_params=True.
_KERNEL_ALIGNMENT = 16


class Carrier(nn.Module):
    """Holds a layer's bytes. The layer runs inside its forward, so it can be an FSDP unit."""

    def __init__(self, layer: "Layer", packed: nn.Parameter) -> None:
        super().__init__()
        self.layer = layer
        self.register_parameter(layer.layout.name, packed)
        self.register_load_state_dict_pre_hook(check_entry)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.run(args, kwargs)

    def extra_repr(self) -> str:
        return f"{self.layer.layout.size} bytes"


class Layer:
    """Takes a layer's tensors out of its tables, and puts views of its bytes there for a call."""

    def __init__(
        self, found: Found, layout: Layout, forms: dict[int, Form], packed: nn.Parameter
    ) -> None:
        self.label, self.parts, self.layout = found.label, found.parts, layout
        self.module = module = found.parts[""]
        self.carrier = Carrier(self, packed).train(module.training)
        self.verified = False
        values = found.values()
        self.slots = list(values)
        originals = list(values.values())
        self.resting: list[Any] = objects.Copy(
            originals,
            objects.holders(originals),
            lambda tensor: Absent(forms[id(tensor)]).bind(self.label, self.device),
        ).value
        self._holders = objects.holders(self.resting)
        self.ways = LibraryWays(self.label, self.parts, self.slots)
        # What was shown before each call or backward in progress.
        self._hidden: list[list[Any]] = []
        self._shown = self.resting
        self._show(self.resting)

        module.add_module(CHILD, self.carrier)
        self._forward: Callable[..., Any] | None = vars(module).get("forward")
        vars(module)["forward"] = self.forward
        vars(module)["register_parameter"] = self.register_parameter
        for part in self.parts.values():
            vars(part)["extra_repr"] = partial(_extra_repr, part.extra_repr)
        if torch_private.has_forward_hooks(module):  # the library's, which may use its tensors
            module.register_forward_pre_hook(self.before_hooks, prepend=True)
            module.register_forward_hook(self.after_hooks, always_call=True)

    def packed(self) -> Tensor:
        """The parameter as FSDP has it now: whole, sharded, or a view of a flat parameter."""
        packed: Tensor = getattr(self.carrier, self.layout.name)
        return packed

    def device(self) -> torch.device:
        return self.packed().device

    # Compiled code cannot follow objects that are made anew for each call.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Not self.carrier, which FSDP1 may have wrapped.
        return vars(self.module)[torch_private.MODULES][CHILD](*args, **kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(argument, DTensor) for argument in args):
            raise self._no_tensor_parallel()
        forward = self._forward or partial(type(self.module).forward, self.module)
        made = self._over_gathered()
        values = made.value
        since = torch_private.next_autograd_number()
        try:
            with self._showing(values), libraries.bias_shielded(self.module):
                guard = Guard(self.label, self.parts, self.slots, made)
                output = forward(*args, **kwargs)
                guard.check((args, kwargs, output))
        except RuntimeError as error:
            self._explain_mixed_precision(error, args)
            raise
        outputs = [item for item in torch_private.leaves(output) if isinstance(item, Tensor)]
        # Such a node may have kept the layer in place of its tensors.
        for node in torch_private.python_nodes(outputs, since):
            torch_private.around_backward(node, partial(self._showing, values))
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_hooks(self, module: nn.Module, args: Any) -> None:
        self._push(self._over_gathered().value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_hooks(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._hidden:  # or else `before_hooks` raised
            self._pop()

    def register_parameter(self, name: str, parameter: nn.Parameter | None) -> None:
        if name.startswith(f"{CHILD}."):  # ColwiseParallel, splitting the bytes as if by rows
            raise self._no_tensor_parallel()
        type(self.module).register_parameter(self.module, name, parameter)

    def over(self, locate: Callable[[int], tuple[UntypedStorage, int]]) -> objects.Copy:
        """The library's objects, given each region's storage and the byte where it starts."""
        device = locate(0)[0].device

        def make(absent: Absent) -> Tensor:
            form = absent.stands_for()
            return (
                form.as_wrapper(device) if form.region is None else form.over(*locate(form.region))
            )

        with _outside_inference_mode():
            return objects.Copy(self.resting, self._holders, make)

    def _over_gathered(self) -> objects.Copy:
        self.check_not_replaced()
        packed = self._whole()
        if packed.data_ptr() % _KERNEL_ALIGNMENT:
            warnings.warn(
                "FSDP1 has put a prepared layer's bytes at an unaligned address, so each call "
                "copies them and keeps the copy until its backward. Pass use_orig_params=True to "
                "save that memory.",
                stacklevel=1,
            )
            packed = packed.detach().clone()
        storage, start = packed.untyped_storage(), int(packed.storage_offset()) * packed.itemsize
        return self.over(lambda region: (storage, start + self.layout.regions[region].start))

    def _whole(self) -> Tensor:
        packed = self.packed()
        self.check_dtype(packed)
        size = self.layout.size
        if (
            isinstance(packed, DTensor)
            or packed.nbytes != size
            or packed.untyped_storage().nbytes() < size
        ):
            raise NotImplementedError(
                f"Calling {self.label} while its bytes are sharded is not supported. Call the FSDP "
                "module that holds this layer, so that it gathers them first."
            )
        # Reading from a GPU makes the host wait, so there it is done once, and after each load.
        if packed.is_cpu or not (self.verified or packed.is_meta):
            self.check_header(packed)
        return packed

    def check_dtype(self, packed: Tensor) -> None:
        if packed.dtype != self.layout.dtype:
            raise NotImplementedError(
                f"Casting the bytes of {self.label} from {self.layout.dtype} to {packed.dtype} is "
                "not supported: it destroys them. Cast the model before prepare_. For FSDP1 mixed "
                "precision, pass its param_dtype to prepare_ as storage_dtype, and wrap the model "
                "with shardable.wrap_policy."
            )

    def check_header(self, packed: Tensor) -> None:
        if not self.layout.heads(packed):
            raise NotImplementedError(
                f"The sharded parameter of {self.label} no longer holds its bytes. Casting, "
                "training or initializing it is not supported, and after to_empty it needs a "
                "checkpoint. Load one. If FSDP1 mixed precision is on, wrap the model with "
                "shardable.wrap_policy, which keeps the bytes apart from what is cast."
            )
        self.verified = True

    def check_not_replaced(self) -> None:
        if self._hidden:
            return
        for slot, value in zip(self.slots, self.resting, strict=True):
            attributes = vars(self.parts[slot.part])
            registered = slot.table and attributes[slot.table].get(slot.name) is not None
            if registered or attributes.get(slot.name) is not value:
                raise NotImplementedError(
                    f"Replacing {objects.dotted(slot[:2])} of {self.label} is not supported once "
                    "it is prepared for sharding. Tie or replace weights before prepare_, or load "
                    "new ones with shardable.load_full_state_dict_."
                )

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

    def _no_tensor_parallel(self) -> NotImplementedError:
        return NotImplementedError(
            f"Tensor parallel is not supported on {self.label}, which is prepared for sharding. "
            "Leave it out of the plan, and shard it with FSDP alone."
        )

    @contextlib.contextmanager
    def _showing(self, values: list[Any]) -> Iterator[None]:
        self._push(values)
        try:
            yield
        finally:
            self._pop()

    def _push(self, values: list[Any]) -> None:
        self._hidden.append(self._shown)
        self._show(values)

    def _pop(self) -> None:
        self._show(self._hidden.pop())

    def _show(self, values: list[Any]) -> None:
        """Real tensors go where the library had them. Absent ones go where FSDP does not look."""
        for slot, value in zip(self.slots, values, strict=True):
            attributes = vars(self.parts[slot.part])
            if slot.table is None or values is self.resting:
                attributes[slot.name] = value
            else:
                attributes.pop(slot.name, None)
            if slot.table:
                # torch passes over a None, and it shows modelopt that the name is still torch's.
                # `update` avoids the __setitem__ of modelopt's table, which would quantize.
                attributes[slot.table].update(
                    {slot.name: None if values is self.resting else value}
                )
        self._shown = values


def _outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """The library's own tensors were made outside it, and only such tensors count their writes."""
    inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


def _extra_repr(original: Callable[[], str]) -> str:
    try:
        return original()
    except NotImplementedError:  # it prints a scale
        return ""


def layers_of(model: nn.Module) -> list[Layer]:
    return [module.layer for module in model.modules() if isinstance(module, Carrier)]
