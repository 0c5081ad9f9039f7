"""Matrix products against codes and scales, and quantization, as torch operators.

They are operators so that `torch.compile` calls them instead of tracing them. Traced, it could
keep the widened weight for backward, or fuse away a rounding and so pick other codes than eager.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import codec, torch_private

_library = torch.library.Library("qfsdp_native", "DEF")

# Past this many rows of input, widening the weight and calling the float kernel is faster.
_INT8_KERNEL_MAX_ROWS = 12


def _suits_int8_kernel(x: Tensor, codes: Tensor, kind: str) -> bool:
    # The kernel is vectorized only for bfloat16 on a CPU, and its loads assume whole, aligned
    # vectors without checking.
    return (
        kind == "int8"
        and x.is_cpu
        and x.dtype == torch.bfloat16
        and 0 < x.size(0) <= _INT8_KERNEL_MAX_ROWS
        and x.size(1) % 32 == 0
        and codes.numel() > 0
        and all(t.is_contiguous() and t.data_ptr() % 32 == 0 for t in (x, codes))
    )


def _float32_is_faster(x: Tensor) -> bool:
    # Without oneDNN's kernel, a bfloat16 product is many times slower than a float32 one.
    return x.is_cpu and x.dtype == torch.bfloat16 and not torch_private.FAST_CPU_BFLOAT16


def _linear(x: Tensor, codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    """`x @ weight.T`, for x [M, K], codes [N, K] and scales [N, 1]."""
    if _suits_int8_kernel(x, codes, kind):
        # The kernel would round the scales to bfloat16, so they are applied after it.
        return torch_private.int8_matmul(x, codes, x.new_ones(codes.size(0))).mul_(scales.t())
    if _float32_is_faster(x):
        return _linear(x.float(), codes, scales, kind).to(x.dtype)
    step = codec.rows_per_block(codes, x.size(0))
    products = []
    for block, scale in zip(codes.split(step), scales.split(step), strict=True):
        if x.dtype == torch.float16:  # a sum over unscaled codes would overflow
            products.append(x.mm(codec.decode(block, scale, kind, x.dtype).t()))
        else:
            numbers, factors = codec.widen(block, scale, kind, x.dtype)
            products.append(x.mm(numbers.t()).mul_(factors.t()))
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)


def _linear_transposed(x: Tensor, codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    """`x @ weight`, for x [M, N]: the gradient of `linear` with respect to its input."""
    if _float32_is_faster(x):
        return _linear_transposed(x.float(), codes, scales, kind).to(x.dtype)
    # Blocks of columns, so that no partial sum is rounded to a 16-bit dtype.
    blocks = codes.split(codec.rows_per_block(codes.t(), x.size(0)), dim=1)
    products = [x.mm(codec.decode(block, scales, kind, x.dtype)) for block in blocks]
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)


def _linear_shape(x: Tensor, codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    return x.new_empty(x.size(0), codes.size(0))


def _linear_transposed_shape(x: Tensor, codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    return x.new_empty(x.size(0), codes.size(1))


def _encode_shape(values: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    codes = values.new_empty(values.shape, dtype=torch.int8)
    return codes, values.new_empty((*values.shape[:-1], 1), dtype=torch.float32)


def _operator(name: str, signature: str, run: Callable[..., Any], shape: Callable[..., Any]) -> Any:
    _library.define(name + signature)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qfsdp_native::{name}", shape, lib=_library)
    return getattr(torch.ops.qfsdp_native, name).default


_PRODUCT = "(Tensor x, Tensor codes, Tensor scales, str kind) -> Tensor"

linear = _operator("linear", _PRODUCT, _linear, _linear_shape)
linear_transposed = _operator(
    "linear_transposed", _PRODUCT, _linear_transposed, _linear_transposed_shape
)
encode = _operator(
    "encode", "(Tensor values, str kind) -> (Tensor, Tensor)", codec.encode, _encode_shape
)
