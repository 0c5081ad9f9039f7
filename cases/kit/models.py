"""The suite's own models: small, but wide enough for every recipe's blocks and groups."""
# mypy: no-warn-return-any

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HIDDEN, VOCABULARY, TOKENS = 128, 256, 256, 32


@dataclass(frozen=True)
class Blueprint:
    name: str
    build: Callable[[], nn.Module]
    """Makes a float model from torch's global random state."""
    sample: Callable[[torch.Generator, int], Tensor]
    """Makes a batch from a generator, for a rank. The input that all ranks share has rank -1."""
    disturb: Callable[[nn.Module], None] = lambda model: None
    """Gives other weights to a model that builds the same ones whatever the seed."""
    foreign: bool = False
    """It is a user's, whose parameters may have any dtype, and whose output any form."""
    arguments: Callable[[Tensor], tuple[tuple[Any, ...], dict[str, Any]]] = lambda x: ((x,), {})
    """The model's inputs, given the batch, which is one of them."""


def features(generator: torch.Generator, rank: int, width: int = WIDTH) -> Tensor:
    """With outliers, as in a language model's activations, and others on each rank."""
    scales = torch.where(torch.arange(width) % 5 == rank % 5, 8.0 + rank % 3, 1)
    return torch.randn(TOKENS, width, generator=generator) * scales


def tokens(generator: torch.Generator, rank: int, vocabulary: int = VOCABULARY) -> Tensor:
    return torch.randint(vocabulary, (2, TOKENS // 2), generator=generator)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Its rows differ tenfold in magnitude, so a scale given to the wrong row shows."""
    layer = nn.Linear(inputs, outputs, bias)
    with torch.no_grad():
        layer.weight.normal_(std=inputs**-0.5).mul_(10 ** (torch.rand(outputs, 1) - 0.7))
    return layer


class FeedForward(nn.Module):
    def __init__(self, width: int = WIDTH, hidden: int = HIDDEN) -> None:
        super().__init__()
        self.up, self.down = linear(width, hidden), linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Stack(nn.Module):
    def __init__(self, block: Any = FeedForward, outputs: int = VOCABULARY, embed: bool = False):
        super().__init__()
        blocks = [block(), block()]  # each is a unit, inside the root's
        self.embed = nn.Embedding(VOCABULARY, WIDTH) if embed else nn.Identity()
        self.blocks = nn.ModuleList(blocks)
        self.norm, self.head = nn.LayerNorm(WIDTH), linear(WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


def tied() -> nn.Module:
    model = Stack(embed=True)
    model.embed.weight = model.head.weight
    return model


class Experts(Stack):
    def forward(self, x: Tensor) -> Tensor:
        mixed = x  # the sign of a token's first feature routes it, so rounding cannot
        for expert, chosen in zip(self.blocks, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            rows = chosen.nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, expert(x[rows]))
        return self.head(self.norm(mixed))


def routed(generator: torch.Generator, rank: int) -> Tensor:
    """Half the tokens for each expert, except on rank 1, where the second expert gets none."""
    x = features(generator, rank)
    x[:, 0] = 1.0
    if rank != 1:
        x[::2, 0] = -1.0
    return x


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH, False), linear(WIDTH, WIDTH, False)
        self.gate_proj, self.up = linear(WIDTH, HIDDEN, False), linear(WIDTH, HIDDEN, False)
        self.down = linear(HIDDEN, WIDTH, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        attended = self.out(heads.transpose(1, 2).flatten(2))
        hidden = self.mlp_norm(x + attended)
        return attended + self.down(F.silu(self.gate_proj(hidden)) * self.up(hidden))


BASE = Blueprint("base", Stack, features)
SINGLE_LINEAR = Blueprint("single_linear", partial(linear, WIDTH, HIDDEN), features)
ODD_DIMS = Blueprint("odd_dims", partial(FeedForward, 10, 20), partial(features, width=10))
ONE_ROW_HEAD = Blueprint("one_row_head", partial(Stack, outputs=1), features)
TIED = Blueprint("tied", tied, tokens)
EXPERTS = Blueprint("experts", Experts, routed)
DECODER = Blueprint("decoder", partial(Stack, DecoderLayer, embed=True), tokens)
# Tensor parallelism sums in another order. A quantizer after that sum would turn the last bit into
# a whole step, so nothing follows it.
ONE_BLOCK = Blueprint("one_block", FeedForward, features)


def uneven(ranks: int) -> Blueprint:
    """The head's rows do not divide by the ranks."""
    rows = VOCABULARY + (VOCABULARY % ranks == 0)
    return Blueprint(f"head_of_{rows}", partial(Stack, outputs=rows), features)


def block_names(model: nn.Module) -> list[str]:
    """The names of the modules that users wrap: the members of the outermost lists of layers."""
    names: list[str] = []
    for name, module in model.named_modules():
        inside = any(f"{name}.".startswith(f"{block}.") for block in names)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not inside:
            names += [
                f"{name}.{key}".lstrip(".")
                for key, child in module.named_children()
                if any(isinstance(layer, nn.Linear) for layer in child.modules())
                and not isinstance(child, nn.ModuleList)
            ]
    return names
