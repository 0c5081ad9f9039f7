"""Seeded batches. Any rank can make any rank's, which is how it runs the reference."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

SHARED = -1
"""In place of a rank: the input that every rank is given."""


def derive_seed(*key: object) -> int:
    return zlib.crc32(repr(key).encode())


@dataclass(frozen=True)
class Data:
    sample: Callable[[torch.Generator, int], Tensor]
    seed: int
    device: torch.device

    def batch(self, source: int, index: object) -> Tensor:
        return self.sample(self._generator("batch", source, index), source).to(self.device)

    def output_gradient(self, source: int, index: object, output: Tensor) -> Tensor:
        """The loss is linear in the output, so an output's last bit cannot change a gradient."""
        generator = self._generator("gradient", source, index)
        return (torch.randn(output.shape, generator=generator) / 16).to(output)

    def _generator(self, *key: object) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, *key))
