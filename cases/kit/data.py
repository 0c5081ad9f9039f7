"""Seeded batches. Any rank can make any rank's, which is how it runs the reference."""

import zlib

import torch
from torch import Tensor

SHARED = -1
"""In place of a rank: the input that every rank is given."""


def derive_seed(*key: object) -> int:
    return zlib.crc32(repr(key).encode())


def seed_torch(seed: int) -> None:
    """As `torch.manual_seed`, which also formats the stack for each kind of device not in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def generator(key: tuple[object, ...]) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*key))


def output_gradient(seed: int, source: int, index: object, output: Tensor) -> Tensor:
    """The loss is linear in the output, so an output's last bit cannot change a gradient."""
    drawn = torch.randn(output.shape, generator=generator((seed, "gradient", source, index)))
    return (drawn / 16).to(output)
