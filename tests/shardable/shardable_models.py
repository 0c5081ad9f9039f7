"""The models of these tests, quantized by a real library or to a format of shardable_formats."""

import importlib

import torch
from shardable_formats import FORMATS
from torch import nn

from on_ranks import device
from qfsdp_matrix import shardable

WIDTH = 64


class LowRank(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.a = nn.Parameter(torch.randn(inputs, 2) * 0.1)
        self.b = nn.Parameter(torch.randn(2, outputs) * 0.1)

    def forward(self, x):
        return x @ self.a @ self.b


class Block(nn.Module):
    def __init__(self, kind, dtype, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, dtype=dtype).requires_grad_(False).to(device())
        self.base = layer(kind, dtype, width)
        self.lora = LowRank(width, width).to(device(), dtype)

    def forward(self, x):
        return x + (self.base(self.norm(x)) + self.lora(x)).tanh()


def layer(kind, dtype=torch.float32, width=WIDTH):
    """`kind` is a key of FORMATS, or backend/recipe."""
    linear = nn.Linear(width, width, dtype=dtype).requires_grad_(False).to(device())
    if kind in FORMATS:
        return FORMATS[kind](linear)
    backend, name = kind.split("/")
    adapter = getattr(importlib.import_module(f"qfsdp_adapters.{backend}"), backend.title())()
    recipe = next(recipe for recipe in adapter.recipes if recipe.name == name)
    sample = torch.randn(4, width, dtype=dtype).to(device())
    return adapter.quantize_before_shard(nn.Sequential(linear), recipe, lambda m: m(sample))[0]


def model(kind, seed=0, dtype=torch.float32, depth=2, width=WIDTH):
    torch.manual_seed(seed)
    built = nn.Sequential(*(Block(kind, dtype, width) for _ in range(depth)))
    shardable.disable_repacking_(built)
    return built


def batch(dtype=torch.float32, width=WIDTH):
    generator = torch.Generator().manual_seed(7)
    return torch.randn(3, width, generator=generator).to(device(), dtype).requires_grad_()


def cast(module, dtype):
    """Past `to`, which would leave a prepared layer's bytes alone."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    return module


def output_and_gradient(module, x):
    x = x.detach().requires_grad_()
    output = module(x)
    output.square().sum().backward()
    return output.detach(), x.grad


def assert_same(actual, expected):
    """Of the same classes, in the same order, and equal bit for bit."""
    assert type(actual) is type(expected) or isinstance(actual, dict)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)))
    elif type(expected) is torch.Tensor:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(_bytes(actual), _bytes(expected))
    elif isinstance(expected, torch.Tensor):
        assert_same(_inner(actual), _inner(expected))
    else:
        assert actual == expected


def _inner(subclass):
    return {k: v for k, v in sorted(vars(subclass).items()) if isinstance(v, torch.Tensor)}


def _bytes(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8)
