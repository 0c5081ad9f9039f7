"""The two number formats, on plain tensors: floats to one-byte codes and row scales, and back.

Codes are always held as `torch.int8`, fp8 too, because gloo moves no float8 tensor and many
copying ops have no float8 kernel.
"""

from typing import Literal

import torch
from torch import Tensor

Kind = Literal["int8", "fp8"]

LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Keeps every scale a normal float32, and gives a row of zeros something to divide by.
_SMALLEST_PEAK = 2.0**-100
# The largest bfloat16 that is still finite as a float16.
_LARGEST_HALF_PEAK = 65280.0


def rows_per_block(matrix: Tensor, uses: int = 1) -> int:
    """How many rows to widen at a time, if each will be multiplied with `uses` vectors.

    On a CPU a small block stays in the cache, and a larger one suits the matrix kernel once that
    takes most of the time. On a GPU the aim is few launches.
    """
    elements = 2**26 if not matrix.is_cpu else 2**22 if uses > 64 else 2**20
    return max(1, elements // max(1, matrix.size(-1)) // 32) * 32


def row_peaks(values: Tensor) -> Tensor:
    """The largest magnitude along the last dimension, in float32."""
    return torch.maximum(values.amax(-1, keepdim=True), -values.amin(-1, keepdim=True)).float()


def scales_for(peaks: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """The scale of each row of a `dtype` weight, from the row's peak.

    The peak is rounded to bfloat16 first. That moves it by less than half a code, and makes
    quantizing a dequantized row give the same bits again in any float dtype. Loading from
    rank 0 depends on it, since there the other ranks can only receive floats.
    """
    largest = _LARGEST_HALF_PEAK if dtype == torch.float16 else torch.finfo(torch.bfloat16).max
    rounded = peaks.clamp(_SMALLEST_PEAK, largest).bfloat16().float()
    # A product, because CPU and CUDA round a division by a constant differently.
    scales = rounded * (1.0 / LARGEST_CODE[kind])
    # A master weight that has diverged must show in the loss, not be clamped away.
    return torch.where(peaks.isfinite(), scales, torch.nan)


def encode(values: Tensor, kind: str, peaks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantize along the last dimension. Pass `peaks` if `values` holds only part of each row."""
    codes = values.new_empty(values.shape, dtype=torch.int8)
    scales = values.new_empty((*values.shape[:-1], 1), dtype=torch.float32)
    if values.is_meta or scales.numel() == 0:
        return codes, scales
    count = scales.numel()
    rows, row_codes = values.reshape(count, -1), codes.view(count, -1)
    step = rows_per_block(rows)
    for start in range(0, count, step):
        span = slice(start, start + step)
        block = rows[span].to(torch.float32, copy=True)
        peak = row_peaks(block) if peaks is None else peaks.reshape(count, 1)[span]
        # No clamp is needed: the peak itself rounds to the largest code.
        block.div_(scales.view(count, 1)[span].copy_(scales_for(peak, kind, values.dtype)))
        if kind == "int8":
            row_codes[span].copy_(block.round_())
        else:
            row_codes[span].view(torch.float8_e4m3fn).copy_(block)
    return codes, scales


def widen(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes as exact numbers of `dtype`, and the scales to multiply those by."""
    if kind == "int8":
        return codes.to(dtype), scales
    if not codes.is_cpu:
        return codes.view(torch.float8_e4m3fn).to(dtype), scales
    # torch's CPU cast from float8 is not vectorized. Moving the sign, exponent and mantissa to
    # their places in a 16-bit float gives the same number times a power of two, subnormals too.
    bits = codes.to(torch.int16)
    if dtype == torch.bfloat16:
        return bits.mul_(2**4).bitwise_and_(~0x7800).view(dtype).mul_(2.0**120), scales
    return bits.mul_(2**7).bitwise_and_(~0x4000).view(torch.float16).to(dtype), scales * 2.0**8


def decode(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """The float weight: each code times its row's scale in float32, then cast to `dtype`."""
    numbers, scales = widen(codes, scales, kind, torch.float32)
    return numbers.mul_(scales).to(dtype)
