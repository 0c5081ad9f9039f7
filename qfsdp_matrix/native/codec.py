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


def rows_per_block(matrix: Tensor) -> int:
    """How many rows to widen at a time: within the cache on a CPU, few launches on a GPU."""
    elements = 2**20 if matrix.is_cpu else 2**26
    return max(1, elements // max(1, matrix.size(-1)))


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
    scales = scales_for(row_peaks(values) if peaks is None else peaks, kind, values.dtype)
    codes = torch.empty(values.shape, dtype=torch.int8, device=values.device)
    if codes.is_meta or codes.numel() == 0:
        return codes, scales
    largest = LARGEST_CODE[kind]
    rows = values.reshape(-1, values.size(-1))
    step = rows_per_block(rows)
    blocks = rows.split(step), scales.reshape(-1, 1).split(step), codes.view_as(rows).split(step)
    for block, scale, out in zip(*blocks, strict=True):
        ratio = block.to(torch.float32, copy=True).div_(scale).clamp_(-largest, largest)
        if kind == "int8":
            out.copy_(ratio.round_())
        else:
            out.view(torch.float8_e4m3fn).copy_(ratio)
    return codes, scales


def widen(codes: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """The numbers that the codes stand for, before scaling. Exact in every float dtype."""
    if kind == "int8":
        return codes.to(dtype)
    if not codes.is_cpu:
        return codes.view(torch.float8_e4m3fn).to(dtype)
    # torch's CPU cast from float8 is not vectorized. Moving the sign, exponent and mantissa to
    # their places in a float16 gives the same number over 2**8, subnormals included.
    bits = codes.to(torch.int16).mul_(2**7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).to(dtype).mul_(2.0**8)


def decode(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """The float weight: each code times its row's scale in float32, then cast to `dtype`."""
    return widen(codes, kind, torch.float32).mul_(scales).to(dtype)
