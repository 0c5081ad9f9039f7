"""The tensor subclasses. Their ops are in `layout`, `compute` and `collectives`.

Both classes report a float dtype, and implement their ops below autograd. So autograd sees a
float weight, saves the subclass itself for backward, and gives it a plain float gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from . import codec, kernels, shards, torch_private

Handler = TypeVar("Handler", bound=Callable[..., Any])
_HANDLERS: dict[Any, Callable[..., Any]] = {}


def implements(*ops: Any) -> Callable[[Handler], Handler]:
    """Register `handler(op, *args, **kwargs)` for one overload of an op, or for all of them."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def inexact(what: object, why: str) -> NotImplementedError:
    """The error for an op that the weight cannot do without changing its values."""
    return NotImplementedError(
        f"{what} is not supported on a quantized weight: {why}. "
        "Call .dequantize() first to work on its float values. If a library asked for it, as "
        "peft's PiSSA and transformers' resize_token_embeddings do, take that step on the float "
        "model and call quantize_ afterwards, or leave the layer unquantized."
    )


def _no_address() -> NoReturn:
    raise RuntimeError(
        "A quantized weight is not one block of memory, so safetensors cannot write it as it is. "
        "Save a transformers model with qfsdp_matrix.native.hugging_face.save_pretrained(model, "
        "folder), and any other with torch.save or dcp.save."
    )


class Rows(NamedTuple):
    """What a row is, the run of values that one scale covers, as ops move the data around."""

    kind: str
    # Its length when quantized. A tensor with shorter rows is a piece, as in tensor parallel.
    length: int
    # The dimension that it runs along, counted from the end.
    axis: int = -1
    # This is a view of some columns, so a write to its scales would change the other columns.
    shares_scales: bool = False
    # A checkpoint is being loaded, which goes on to write those other columns as well.
    restoring: bool = False

    def copied(self) -> "Rows":
        return Rows(self.kind, self.length, self.axis)


class RowwiseTensor(Tensor):
    """A weight that is quantized by rows, now (`QuantizedWeight`) or on use (`MasterWeight`)."""

    PART_NAMES: ClassVar[tuple[str, ...]]
    rows: Rows
    # Viewed in a shape that has no dimension for the rows, such as (-1,). The parts keep theirs.
    flattened: bool

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls: type["Weight"],
        parts: Sequence[Tensor],
        rows: Rows,
        dtype: torch.dtype,
        shape: Sequence[int] | None = None,
    ) -> "Weight":
        first = parts[0]
        flattened = shape is not None and tuple(shape) != tuple(first.shape)
        self = torch_private.make_wrapper(
            cls,
            first.shape if shape is None else shape,
            strides=None if flattened else first.stride(),
            dtype=dtype,
            device=first.device,
        )
        self.rows = rows
        self.flattened = flattened
        for name, part in zip(cls.PART_NAMES, parts, strict=True):
            setattr(self, name, part)
        return self

    @property
    def parts(self) -> list[Tensor]:
        """The plain tensors inside: one value per element, then one scale per row, if any."""
        return [getattr(self, name) for name in self.PART_NAMES]

    @property
    def has_whole_rows(self) -> bool:
        return self.parts[0].size(self.rows.axis) >= self.rows.length

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, RowwiseTensor) or type(new) is not type(self):
            raise inexact("Assigning another type of tensor to .data", "it cannot change its type")
        # torch replaces the wrapper's shape, dtype and device, and knows nothing of the parts.
        torch_private.set_data(self, new)
        for name in (*self.PART_NAMES, "rows", "flattened"):
            setattr(self, name, getattr(new, name))

    def storage(self) -> Any:
        """safetensors asks this for an address last, so its error is the one that people see."""
        storage: Any = super().storage()
        storage.data_ptr = _no_address
        return storage

    def view_of(
        self, parts: Sequence[Tensor], rows: Rows | None = None, shape: Sequence[int] | None = None
    ) -> Self:
        """Wrap views of this tensor's parts."""
        if torch.is_inference_mode_enabled() and not self.is_inference():
            # torch ties a view to its base's version counter, which an inference tensor lacks.
            with torch.inference_mode(False):
                return type(self)(parts, rows or self.rows, self.dtype, shape)
        return type(self)(parts, rows or self.rows, self.dtype, shape)

    def dequantize(self) -> Tensor:
        """A new plain tensor of the values held. For a master weight, those are not rounded."""
        result: Tensor = _Dequantize.apply(self)
        return result

    def floats(self) -> Tensor:
        """The values held, outside autograd. May share memory with this tensor."""
        raise NotImplementedError

    def quantized(self) -> "QuantizedWeight":
        """The weight that a forward pass computes with."""
        raise NotImplementedError

    def _shard_to_gather(self, module: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @classmethod
    def other_op(cls, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    # After a graph break, Dynamo would otherwise try to compile the handlers as model code.
    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(op) or _HANDLERS.get(op.overloadpacket)
        if handler is not None:
            return handler(op, *args, **kwargs)
        # Under inference_mode, ops such as `linear` arrive whole.
        result = op.decompose(*args, **kwargs)
        return cls.other_op(op, args, kwargs) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[type[Self], Rows, torch.dtype]]:
        return list(self.PART_NAMES), (type(self), self.rows, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor],
        context: tuple[type["RowwiseTensor"], Rows, torch.dtype],
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> "RowwiseTensor":
        cls, rows, dtype = context
        return cls([parts[name] for name in cls.PART_NAMES], rows, dtype, outer_size)

    def __get_tensor_shard__(self, index: object) -> Self:
        """What `torch.distributed.checkpoint` reads from and writes to."""
        return self.view_of(self.parts, self.rows._replace(restoring=True), self.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            copy = nn.Parameter(copy, self.requires_grad)
        if self.is_leaf and self.grad is not None:
            copy.grad = self.grad.clone()
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        # No values: FSDP frees a gathered weight's storage, and reading it then would crash.
        return (
            f"{type(self).__name__}({self.rows.kind}, shape={tuple(self.shape)}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def fsdp_pre_all_gather(
        self,
        mesh: DeviceMesh,
        outer_size: torch.Size,
        outer_stride: tuple[int, ...],
        module: nn.Module,
        mp_policy: MixedPrecisionPolicy,
    ) -> tuple[tuple[Tensor, ...], tuple[int, Tensor | None]]:
        """Hand FSDP2 this rank's codes and scales, for the unit's one all-gather."""
        if self.shape[1:] != outer_size[1:]:
            raise shards.wrong_shard_dim(f"the weight of {type(module).__name__}")
        codes, scales = self._shard_to_gather(module, mp_policy.param_dtype or self.dtype)
        if mesh.size() == 1:
            # With nothing to gather, FSDP2 copies the first input and drops the rest.
            return (codes,), (outer_size[0], scales)
        padded = -(-outer_size[0] // mesh.size())
        codes, scales = shards.pad_rows(codes, padded), shards.pad_rows(scales, padded)
        return (codes, torch_private.exempt_from_shape_check(scales)), (outer_size[0], None)

    def fsdp_post_all_gather(
        self,
        gathered: tuple[Tensor, ...],
        metadata: tuple[int, Tensor | None],
        param_dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple["QuantizedWeight", tuple[Tensor, ...]] | None:
        """Wrap FSDP2's own buffers, which it frees and refills in place from then on."""
        count, own_scales = metadata
        if out is not None:
            if own_scales is not None:
                weight = torch_private.local_tensor(out)
                assert isinstance(weight, QuantizedWeight)
                weight.scales.copy_(own_scales)
            return None
        scales = gathered[1][:count] if own_scales is None else own_scales.clone()
        return QuantizedWeight((gathered[0][:count], scales), self.rows.copied(), param_dtype), ()


Weight = TypeVar("Weight", bound=RowwiseTensor)


class QuantizedWeight(RowwiseTensor):
    """One byte per element and one float32 scale per row."""

    PART_NAMES = ("codes", "scales")
    codes: Tensor
    scales: Tensor

    def floats(self) -> Tensor:
        values = codec.decode(self.codes, self.scales, self.rows.kind, self.dtype)
        return values.reshape(self.shape)

    def quantized(self) -> "QuantizedWeight":
        return self

    def element_size(self) -> int:
        """The size of a code, not of the dtype: `get_memory_footprint` and its like count this."""
        return self.codes.element_size()

    def _shard_to_gather(self, module: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.codes, self.scales

    @classmethod
    def other_op(cls, op: Any, args: Any, kwargs: Any) -> Any:
        raise inexact(op, "it would have to dequantize or round")


class MasterWeight(RowwiseTensor):
    """Float values for the optimizer, quantized whenever they are gathered or multiplied by."""

    PART_NAMES = ("master",)
    master: Tensor

    def floats(self) -> Tensor:
        return self.master.view(self.shape) if self.flattened else self.master

    def quantized(self) -> QuantizedWeight:
        if not self.has_whole_rows:
            raise NotImplementedError(
                "Computing with part of each row of a training=True weight is not supported "
                "outside FSDP2, because the scales depend on the other columns. Under row-wise "
                "tensor parallel, also apply fully_shard (a mesh of one rank will do)."
            )
        axis = self.rows.axis
        parts = kernels.encode(self.master.movedim(axis, -1), self.rows.kind)
        parts = [part.movedim(-1, axis) for part in parts]
        return QuantizedWeight(parts, self.rows.copied(), self.dtype, self.shape)

    def _shard_to_gather(self, module: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Cast first, so that mixed precision gives the same codes as `.to(dtype)` does.
        values = self.master.to(dtype)
        peaks = None
        if not self.has_whole_rows:
            peaks = shards.whole_row_peaks(values, module.get_parameter("weight"))
        return codec.encode(values, self.rows.kind, peaks)

    @classmethod
    def other_op(cls, op: Any, args: Any, kwargs: Any) -> Any:
        """Optimizers, initializers and norms work on the floats.

        Nothing else may: a fused layer would run on them too, and silently skip quantization.
        """

        def unwrap(weight: RowwiseTensor) -> Tensor:
            if not isinstance(weight, MasterWeight):
                raise inexact(op, "it would have to dequantize or round")
            return weight.floats()

        if torch.Tag.inplace_view in op.tags:
            raise inexact(op, "its shape cannot change in place")
        updates = torch_private.returns_its_first_argument(op)
        if not (
            (updates and isinstance(args[0], MasterWeight))
            or {torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags)
            or torch_private.is_optimizer_kernel(op)
        ):
            raise inexact(op, "it has no 8-bit kernel")
        plain_args, plain_kwargs = torch_private.map_only(RowwiseTensor, unwrap, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        return args[0] if updates else result


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: RowwiseTensor) -> Tensor:
        values = weight.floats()
        return values.clone() if isinstance(weight, MasterWeight) else values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
